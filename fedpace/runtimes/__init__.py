"""The runtimes that carry messages between server and nodes.

All uses of Flower's deprecated and private names are in this package.
"""
