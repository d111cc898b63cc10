"""Splitting a source that is read whole, without leaking groups or copies between the splits."""
