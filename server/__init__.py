"""The server. `schedules/synchronous.py` has a round, and `assembly.py` chooses its parts."""
