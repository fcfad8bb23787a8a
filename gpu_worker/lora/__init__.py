"""LoRA adapters' caches, and their part in a step. The scheduler decides what is cached."""
