"""Publishes KV cache events to other processes, over gRPC and through Redis."""
