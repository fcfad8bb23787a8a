"""Multiplexed streams to the schedulers, which resume after a failure."""
