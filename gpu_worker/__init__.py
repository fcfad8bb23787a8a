"""The worker: it holds the weights and the KV pools, and runs the steps it is sent."""
