"""KV events for other processes."""
