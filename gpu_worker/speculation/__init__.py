"""Speculative decoding: one verifier for trees of drafts, and the drafters that make them."""
