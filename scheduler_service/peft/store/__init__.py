"""The registered adapters, on disk."""
