"""What a request counts for against max_open_bytes."""

from octavo_api.v1.request_pb2 import GenerateRequest


def open_bytes(request: GenerateRequest, num_sequences: int) -> int:
    """Each sequence has a copy of the prompt."""
    num_copies = max(num_sequences, 1) - 1
    return request.ByteSize() + (num_copies and num_copies * request.prompt.ByteSize())
