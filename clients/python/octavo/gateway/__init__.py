"""The OpenAI-compatible HTTP gateway: a client of the gRPC API, in a process of its own."""
