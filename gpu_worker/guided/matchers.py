"""Follows sequences through their grammars, and gives each step's token masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from gpu_worker.guided.errors import cause

# Enough for two steps of 128 beams.
_MAX_SNAPSHOTS = 256
# Beyond every vocabulary. llguidance fails a parser for this id, but raises for a negative one.
_NO_SUCH_ID = 1 << 31


@dataclass(slots=True, eq=False)
class Matcher:
    """One sequence's place in its grammar. Only this file reads the fields."""

    parser: LLMatcher
    # Equal for parsers that share a lexer.
    lane: int
    # The bit by which llguidance says that the output may end, or that the parser has failed.
    eos_id: int
    has_ended: bool = False

    def copy(self) -> "Matcher":
        return Matcher(self.parser.deep_copy(), self.lane, self.eos_id, self.has_ended)


class Grammar:
    """One request's guide. For one thread at a time."""

    def __init__(self, root: LLMatcher, eos_id: int) -> None:
        self._root = root
        self._eos_id = eos_id
        # By output, oldest first. They never compute masks, so a rollback leaves no stale one.
        self._snapshots: dict[tuple[int, ...], LLMatcher] = {}

    def start(self, output_ids: Sequence[int]) -> Matcher:
        """The state after these generated tokens. A failure shows in `fill_masks`."""
        output = tuple(output_ids)
        parser = self._snapshots.get(output) if output else self._root
        if parser is None:
            parser, num_taken = self._nearest(output)
            _consume(parser, output[num_taken:], self._eos_id)
            if not parser.is_error():
                self._remember(output, parser)
        return Matcher(parser.deep_copy(), id(self._root), self._eos_id)

    def _nearest(self, output: tuple[int, ...]) -> tuple[LLMatcher, int]:
        """A new parser that has taken the start of `output`, and how many tokens that is."""
        if (parent := self._snapshots.get(output[:-1])) is not None:
            return parent.deep_copy(), len(output) - 1
        if self._snapshots:
            other, snapshot = next(reversed(self._snapshots.items()))
            num_shared = _num_shared(output, other)
            parser = snapshot.deep_copy()
            # Some of Lark's extensions cannot roll back.
            if num_shared and parser.rollback(len(other) - num_shared):
                return parser, num_shared
        return self._root.deep_copy(), 0

    def _remember(self, output: tuple[int, ...], parser: LLMatcher) -> None:
        # The parent stays, for the other beams that come from it.
        self._snapshots.pop(output[:-2], None)
        self._snapshots[output] = parser
        if len(self._snapshots) > _MAX_SNAPSHOTS:
            del self._snapshots[next(iter(self._snapshots))]


def fill_masks(
    matchers: Sequence[Matcher],
    new_ids: Sequence[Sequence[int]],
    end_ids: Sequence[Sequence[int]],
    masks: NDArray[np.int32],
) -> dict[int, str]:
    """Advances each matcher by its new ids, then sets bit t % 32 of word t // 32 if t may follow.

    The matchers are distinct, and of one `Grammars`. A row's end ids are allowed just where its
    output is complete. Rows that have taken an end id are zero, and so are rows that have failed,
    whose errors are returned.
    """
    if not matchers:
        return {}
    _advance(matchers, new_ids, end_ids)
    # Each thread takes a run of the list, so this order keeps them off each other's lexers.
    order = sorted(range(len(matchers)), key=[matcher.lane for matcher in matchers].__getitem__)
    fill_next_token_bitmask_par(_executor(), [(matchers[row].parser, row) for row in order], masks)

    words = masks.view(np.uint32)
    eos_word, eos_bit = divmod(matchers[0].eos_id, 32)
    signals = words[:, eos_word] & np.uint32(1 << eos_bit)
    words[:, eos_word] ^= signals
    is_complete = np.zeros(len(matchers), np.bool_)
    errors = {}
    for row in np.flatnonzero(signals).tolist():
        matcher = matchers[row]
        if matcher.has_ended:
            words[row] = 0
        elif matcher.parser.is_error():
            words[row] = 0
            errors[row] = cause(matcher.parser.get_error())
        else:
            is_complete[row] = matcher.parser.is_accepting()
    _write_end_ids(words, end_ids, is_complete)
    return errors


@cache
def _executor() -> LLExecutor:
    return LLExecutor()


def _advance(
    matchers: Sequence[Matcher], new_ids: Sequence[Sequence[int]], end_ids: Sequence[Sequence[int]]
) -> None:
    singles = []
    for matcher, ids, ends in zip(matchers, new_ids, end_ids, strict=True):
        if len(ids) == 1 and 0 <= ids[0] != matcher.eos_id and ids[0] not in ends:
            singles.append((matcher.parser, ids[0]))
        elif any(token_id in ends for token_id in ids) and not matcher.parser.is_error():
            matcher.has_ended = True
            # A failed parser costs nothing in later steps, and signals its row.
            matcher.parser.consume_token(_NO_SUCH_ID)
        else:
            _consume(matcher.parser, ids, matcher.eos_id)
    if singles:
        _executor().consume_token_par(singles)


def _consume(parser: LLMatcher, token_ids: Sequence[int], eos_id: int) -> None:
    if len(token_ids):
        may_be_text = min(token_ids) >= 0 and eos_id not in token_ids
        parser.consume_tokens(list(token_ids) if may_be_text else [_NO_SUCH_ID])


def _write_end_ids(
    words: NDArray[np.uint32], end_ids: Sequence[Sequence[int]], is_complete: NDArray[np.bool_]
) -> None:
    """An end id may be ordinary text, which the grammar has allowed in an incomplete output."""
    rows = np.repeat(np.arange(len(end_ids)), list(map(len, end_ids)))
    ids = np.fromiter(chain.from_iterable(end_ids), np.int64, len(rows))
    # A model's config may name an end id that its logits lack.
    exists = (ids >= 0) & (ids < 32 * words.shape[1])
    rows, ids = rows[exists], ids[exists]
    bits = (1 << (ids % 32)).astype(np.uint32)
    np.bitwise_and.at(words, (rows, ids // 32), ~bits)
    np.bitwise_or.at(words, (rows, ids // 32), bits * is_complete[rows])


def _num_shared(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
