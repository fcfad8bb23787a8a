"""Turns a JSON schema, as tools really write it, into one that llguidance enforces exactly."""
