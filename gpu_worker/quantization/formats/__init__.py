"""Reads published quantised checkpoints, a file for each family of formats."""
