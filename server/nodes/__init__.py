"""Reaching the nodes: which are there, which users they serve, and sending to them."""
