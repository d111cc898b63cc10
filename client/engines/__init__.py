"""Engines, which train and evaluate a model on a node."""
