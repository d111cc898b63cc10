"""One round, from choosing its users to scoring the new model."""
