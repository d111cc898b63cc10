"""Reading a dataset, and what its samples look like."""
