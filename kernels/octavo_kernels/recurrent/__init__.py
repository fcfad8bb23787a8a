"""Convolutions and scans with recurrent state."""
