"""Stubs generated from the protos beside them by `make protos`."""
