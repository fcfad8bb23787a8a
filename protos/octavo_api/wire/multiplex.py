"""Packs the messages of the multiplexed stream, for clients, schedulers and their relays."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import accumulate, chain, pairwise

from octavo_api.v1 import executor_pb2 as pb
from octavo_api.wire.limits import MAX_MESSAGE_BYTES

# Messages are small, so that the server starts on a burst's first requests while the rest travel.
_BATCH_BYTES = 256 << 10

MAX_REQUEST_BYTES = MAX_MESSAGE_BYTES - 2 * _BATCH_BYTES

# An item is a request to start, an answer to a logits callback, or a tag to cancel.
OutgoingItem = pb.TaggedRequest | pb.LogitsCallbackResult | int
# These are a sequence's new token ids and text. A named tuple would cost more than the rest of
# a row's way through the columns.
NewTokens = tuple[list[int], str]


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


def write_columns(rows: Mapping[int, NewTokens], columns: pb.TokenColumns) -> None:
    """Writes one or more rows, which are keyed by their tags."""
    token_ids, texts = zip(*rows.values(), strict=True)
    columns.tags.extend(rows)
    columns.num_tokens.extend(map(len, token_ids))
    columns.token_ids.extend(chain.from_iterable(token_ids))
    columns.texts.extend(texts)


def read_columns(columns: pb.TokenColumns) -> Iterator[tuple[int, NewTokens]]:
    """Returns each row with its tag."""
    flat, bounds = columns.token_ids[:], accumulate(columns.num_tokens[:], initial=0)
    token_ids = [flat[start:end] for start, end in pairwise(bounds)]
    return zip(columns.tags[:], zip(token_ids, columns.texts[:], strict=True), strict=True)
