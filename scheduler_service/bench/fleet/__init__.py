"""Measures a scheduler over simulated workers: `octavo bench fleet`."""
