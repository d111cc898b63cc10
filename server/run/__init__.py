"""A whole run in its folder: starting or resuming it, running its rounds and ending it."""
