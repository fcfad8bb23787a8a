"""Benchmarks of the scheduler that need no model."""
