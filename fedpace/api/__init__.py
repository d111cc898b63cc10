"""fedpace from Python. Training happens in child processes, whatever the caller has imported."""
