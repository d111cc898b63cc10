"""From a folder of runs to numbers, a verdict, figures and a page."""
