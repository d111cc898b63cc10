"""A node's arithmetic, behind one interface."""
