"""Decodes audio into Whisper's features, and turns its output into segments and subtitles."""
