"""A service's process, logs and traces."""
