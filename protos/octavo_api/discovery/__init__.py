"""Finds services and their cached KV blocks through Redis."""
