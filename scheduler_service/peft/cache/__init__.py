"""Decides which adapters each worker's caches hold."""
