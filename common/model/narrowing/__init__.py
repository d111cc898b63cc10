"""Finding out how a Keras model can be made narrower, and building the narrower model."""
