"""Encodings and limits that both ends of a connection rely on."""
