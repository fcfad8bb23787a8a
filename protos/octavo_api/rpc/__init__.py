"""Opens gRPC channels and servers."""
