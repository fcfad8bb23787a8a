"""Checks that many request fields share. Each raises an error that names the field."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.limits import MAX_WORD_TOKENS
from octavo_api.wire.options import OptionValues, Range, RequestFeature, first_conflict

MAX_WORDS = 1024

# The scheduler does without the other features where an option rules them out.
_REFUSALS = {
    RequestFeature.BEAM_SEARCH: "cannot be used with beam search",
    RequestFeature.SAMPLING: "is for beam search; set beam_width",
    RequestFeature.TOP_K_MODE: "cannot be used in the top-k mode",
    RequestFeature.TOP_P_MODE: "cannot be used in the top-p mode",
    RequestFeature.UNARY_CALL: "logits come in chunks; use GenerateStream or Multiplex",
    RequestFeature.CLIENT_DISAGGREGATION: (
        "cannot be used in a context-only or generation-only request"
    ),
    RequestFeature.NO_PREFIX_CACHING: "cannot be used while block_reuse is off",
    RequestFeature.RECURRENT_MODEL: "cannot be used with recurrent layers",
    RequestFeature.ENCODER_MODEL: "cannot be used with an encoder",
}


def at_most(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise OctavoError.invalid(field, f"has {count} {unit}, and the limit is {limit}")


def within(field: str, value: float, low: float, high: float) -> None:
    # The comparison is negated as a whole so that NaN is refused too.
    if not low <= value <= high:
        raise OctavoError.invalid(field, f"must be from {low} to {high}, not {value}")


def in_range(field: str, value: float, allowed: Range) -> None:
    low, high, includes_low = allowed
    if high is not None and includes_low:
        within(field, value, low, high)
    elif not ((low <= value if includes_low else low < value) and (high is None or value <= high)):
        least = f"at least {low}" if includes_low else f"above {low}"
        most = "" if high is None else f" and at most {high}"
        raise OctavoError.invalid(field, f"must be {least}{most}, not {value}")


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


def refuse_conflicts(active: OptionValues, feature: RequestFeature) -> None:
    """Refuses the first of the options that rules the feature out."""
    if path := first_conflict(active, feature):
        raise OctavoError.invalid(path, _REFUSALS[feature])


def refuse_any(fields: Iterable[tuple[str, object]], problem: str) -> None:
    """Refuses the first field whose condition holds."""
    for field, is_refused in fields:
        if is_refused:
            raise OctavoError.invalid(field, problem)
