"""The encoding and cryptography of secure aggregation, which nodes and server share."""
