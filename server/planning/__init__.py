"""Planners, which decide each trip's steps, deadline and width."""
