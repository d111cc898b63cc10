"""The server. `rounds/play.py` says what a round does, and `run/loop.py` plays a run's rounds."""
