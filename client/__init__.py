"""A node: its data, its pace, its engine and the ClientApp around it."""
