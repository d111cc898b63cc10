"""fedpace against pfl, Flower and the arithmetic limit."""
