"""The KV cache manager: which sequence holds which block, and which prefixes are cached."""
