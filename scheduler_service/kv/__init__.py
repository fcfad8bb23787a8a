"""Block bookkeeping: who holds which KV block, and which prefixes are cached."""
