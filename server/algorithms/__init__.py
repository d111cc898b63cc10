"""The independent parts of which the server's side of an algorithm is made."""
