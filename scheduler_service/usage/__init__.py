"""Metering: what each request counts as, the records of that, and tenants' rate limits."""
