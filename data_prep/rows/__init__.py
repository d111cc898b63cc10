"""Users' own data, which is read whole: what leaks between its rows, and how it is split."""
