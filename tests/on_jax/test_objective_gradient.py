"""The gradient of a custom objective, on JAX."""

from tests.own_models.test_objectives import test_the_gradient_with_an_anchor_is_the_objectives

__all__ = ["test_the_gradient_with_an_anchor_is_the_objectives"]
