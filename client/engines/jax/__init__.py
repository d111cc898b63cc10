"""Keras models on JAX. Import these modules after `load_jax`."""
