"""The checks that many fields share. Each names the field and its limit."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.limits import MAX_WORD_TOKENS

MAX_WORDS = 1024


def at_most(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise OctavoError.invalid(field, f"has {count} {unit}, and the limit is {limit}")


def within(field: str, value: float, low: float, high: float) -> None:
    # The test is of the range that passes, because NaN fails every comparison.
    if not low <= value <= high:
        raise OctavoError.invalid(field, f"must be from {low} to {high}, not {value}")


def share(field: str, value: float) -> None:
    if not 0 < value <= 1:
        raise OctavoError.invalid(field, f"must be above 0 and at most 1, not {value}")


def ids_below(field: str, token_ids: ArrayLike, limit: int) -> None:
    ids = np.asarray(token_ids, np.int32)
    outside = ids[(ids < 0) | (ids >= limit)]
    if len(outside):
        raise OctavoError.invalid(field, f"ids must be from 0 to {limit - 1}, not {outside[0]}")


def finite_rows(field: str, data: bytes, width: int) -> None:
    if len(data) % (4 * width):
        raise OctavoError.invalid(field, f"must be rows of {width} float32 values")
    if not np.isfinite(np.frombuffer(data, "<f4")).all():
        raise OctavoError.invalid(field, "must be finite")


def words(field: str, values: Sequence[pb.TokenIds], vocab_size: int) -> None:
    at_most(field, len(values), MAX_WORDS, "words")
    if not all(0 < len(word.ids) <= MAX_WORD_TOKENS for word in values):
        raise OctavoError.invalid(field, f"each must have 1 to {MAX_WORD_TOKENS} tokens")
    ids_below(field, [token_id for word in values for token_id in word.ids], vocab_size)


def refuse_any(fields: Iterable[tuple[str, object]], problem: str) -> None:
    """Refuses the first field whose condition holds."""
    for field, is_refused in fields:
        if is_refused:
            raise OctavoError.invalid(field, problem)
