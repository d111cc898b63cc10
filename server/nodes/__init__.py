"""Reaching the nodes: who is there, whom they serve, and sending to them."""
