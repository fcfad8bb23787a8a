"""Checks and tokenises each request before it is queued."""
