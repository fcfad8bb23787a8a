"""Adapters: their store, and which of them each worker caches."""
