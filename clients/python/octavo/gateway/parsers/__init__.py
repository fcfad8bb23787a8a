"""Finds reasoning and tool calls in a model's output."""
