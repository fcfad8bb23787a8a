"""Batched LoRA over paged adapter weights."""
