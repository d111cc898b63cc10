"""Federated learning with real stragglers."""
