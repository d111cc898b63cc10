"""The JAX engine. Import these modules after `load_jax`."""
