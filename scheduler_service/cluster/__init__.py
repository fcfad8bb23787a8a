"""Keeps track of the workers and of the other schedulers."""
