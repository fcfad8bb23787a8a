"""The gateway's connection to the schedulers."""
