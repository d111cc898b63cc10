"""Decoding users' uploads, and combining them into one."""
