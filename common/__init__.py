"""What the server, the clients and data preparation share."""
