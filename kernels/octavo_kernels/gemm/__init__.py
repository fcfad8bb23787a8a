"""Matmuls with plain and quantised weights."""
