"""Tables: a row a sample, with a label column, perhaps a user column, and features."""
