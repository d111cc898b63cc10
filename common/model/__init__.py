"""Models: their names, their weights and building them in Keras."""
