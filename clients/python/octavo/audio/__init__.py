"""Turns audio files into requests for Whisper. The clients and the gateway both use it."""
