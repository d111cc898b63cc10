"""Choosing the users who train."""
