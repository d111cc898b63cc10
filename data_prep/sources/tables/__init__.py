"""Table sources, with a row for each sample: a label, features, and perhaps a user."""
