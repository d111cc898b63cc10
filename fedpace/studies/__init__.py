"""Studies: from a file to a plan, and from the plan to a folder of runs."""
