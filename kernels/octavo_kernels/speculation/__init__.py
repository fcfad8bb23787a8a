"""Proposing and verifying drafts for speculative decoding."""
