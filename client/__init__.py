"""A node: the ClientApp, its compiled trainer and its pace."""
