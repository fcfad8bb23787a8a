"""The size that a request counts for against max_open_bytes."""

from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.prompt_batches import prompts_in

# A token id takes this much memory, though a small one takes a single byte in a message.
TOKEN_ID_BYTES = 4


def open_bytes(request: GenerateRequest, num_sequences: int) -> int:
    """Counts the prompt once for each sequence, since each has a copy of it."""
    sent_bytes = request.prompt.ByteSize()
    num_ids = sum(len(prompt.token_ids.ids) for prompt in prompts_in(request.prompt))
    kept_bytes = max(sent_bytes, TOKEN_ID_BYTES * num_ids)
    return request.ByteSize() - sent_bytes + max(num_sequences, 1) * kept_bytes
