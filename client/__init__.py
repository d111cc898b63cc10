"""The node: its data, its client parts, its engines and the ClientApp around it."""
