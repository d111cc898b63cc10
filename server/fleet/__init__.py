"""Modelled devices: who owns which, how long their rounds take, and fitting them to a ledger."""
