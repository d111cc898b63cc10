"""Keras models on TensorFlow. Import these modules after `load_tensorflow`."""
