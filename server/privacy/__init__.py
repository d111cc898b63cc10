"""Differential privacy on the server: its guarantees, cohorts, noise and accounts."""
