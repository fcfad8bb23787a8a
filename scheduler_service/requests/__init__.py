"""A request from its arrival to its last response: checks, tokens and text."""
