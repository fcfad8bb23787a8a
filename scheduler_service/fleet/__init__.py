"""The workers: leases, step streams and routing."""
