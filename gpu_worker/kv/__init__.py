"""The KV tiers below the device: the host pool and the connector."""
