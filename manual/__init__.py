"""The generator of the manual's reference pages for commands, config keys and the Python API."""
