"""Adapters to Flower: a ServerApp, strategies, and a Grid as the transport."""
