"""The persistent batch, its block tables and KV pools, and attention metadata."""
