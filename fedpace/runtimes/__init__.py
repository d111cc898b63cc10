"""What carries the messages. Deprecated and private Flower names stay in this package."""
