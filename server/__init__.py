"""The ServerApp: rounds, algorithms, stragglers and the run folder."""
