"""Starting, resuming and replaying runs, here or in worker processes."""
