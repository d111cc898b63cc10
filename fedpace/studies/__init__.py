"""Studies: reading a study file, planning its runs, running them and comparing them."""
