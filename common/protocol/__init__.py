"""What the server and its nodes exchange, and the counting that they must agree on."""
