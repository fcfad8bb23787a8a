"""API keys, service secrets and TLS."""
