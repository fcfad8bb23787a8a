"""Packs what a caller sends on the multiplexed stream, for clients and for a peer's relay."""

from collections import deque
from collections.abc import Iterator

from octavo_api.v1 import executor_pb2 as pb
from octavo_api.wire.limits import MAX_MESSAGE_BYTES

# Messages are small, so that the server starts on a burst's first requests while the rest travel.
_BATCH_BYTES = 256 << 10

MAX_REQUEST_BYTES = MAX_MESSAGE_BYTES - 2 * _BATCH_BYTES

# An item is a request to start, an answer to a logits callback, or a tag to cancel.
OutgoingItem = pb.TaggedRequest | pb.LogitsCallbackResult | int


def take_message(outbox: deque[OutgoingItem]) -> pb.MultiplexRequest:
    return fill_message(outbox.popleft() for _ in range(len(outbox)))


def fill_message(items: Iterator[OutgoingItem]) -> pb.MultiplexRequest:
    """Packs items into one message, and leaves those that do not fit in the iterator."""
    message, num_bytes = pb.MultiplexRequest(), 0
    for item in items:
        if isinstance(item, int):
            message.cancel_tags.append(item)
            continue
        if isinstance(item, pb.TaggedRequest):
            message.starts.append(item)
        else:
            message.callback_results.append(item)
        num_bytes += item.ByteSize()
        if num_bytes >= _BATCH_BYTES:
            break
    return message
