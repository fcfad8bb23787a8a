"""Reads the files that users supply and writes to their terminals, trusting no contents."""
