"""Structured output: compiles a request's guide to a grammar, and computes its token masks."""
