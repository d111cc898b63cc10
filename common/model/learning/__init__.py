"""A Keras model's loss, metrics and optimiser, for any backend. Import after `load_backend`."""
