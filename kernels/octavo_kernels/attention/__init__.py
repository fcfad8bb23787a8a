"""Paged attention, RoPE and the KV cache writes."""
