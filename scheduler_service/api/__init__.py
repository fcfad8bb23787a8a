"""The Executor gRPC service."""
