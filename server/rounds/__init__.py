"""The steps of a round, which every schedule shares."""
