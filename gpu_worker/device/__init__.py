"""Device and pinned host memory, and copies between them."""
