"""Continuous batching (in-flight batching). It deals in integers and lists, and does no I/O."""
