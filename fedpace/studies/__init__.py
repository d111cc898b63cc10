"""Studies: reading a study file, planning its runs, and running them."""
