"""The HTTP APIs. Each translates its own JSON, and leaves the rest to `operations`."""
