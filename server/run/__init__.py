"""A whole run in its folder: starting or resuming it, playing its rounds and ending it."""
