"""Loads a model, sizes its pools and warms it up."""
