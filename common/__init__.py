"""The code that the server, the clients and data preparation share."""
