"""Models: identifying them, building them in Keras and handling their weights."""
