"""The web console: its files, and the live figures that it shows."""
