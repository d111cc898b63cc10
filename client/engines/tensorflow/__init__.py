"""The TensorFlow engine. Import these modules after `load_tensorflow`."""
