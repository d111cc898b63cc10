"""The server parts of algorithms, and the pipeline that calls them."""
