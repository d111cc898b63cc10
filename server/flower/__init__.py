"""The core as Flower knows it: a ServerApp, strategies and a Grid as its transport."""
