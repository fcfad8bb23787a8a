"""The Worker gRPC service."""
