"""Chooses each request's worker, also for failover and disaggregated serving."""
