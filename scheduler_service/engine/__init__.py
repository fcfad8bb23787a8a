"""Runs one worker: its steps, adapter loads and KV transfers."""
