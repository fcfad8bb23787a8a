"""Advances sequences through their grammars, and computes each step's token bitmasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from gpu_worker.guided.errors import cause

# This is enough for two steps of 128 beams.
_MAX_SNAPSHOTS = 256
# No vocabulary has this id. llguidance fails a parser that gets it, but raises for a negative id.
_NO_SUCH_ID = 1 << 31


@dataclass(slots=True, eq=False)
class Matcher:
    """One sequence's state in its grammar. Only this module reads the fields."""

    parser: LLMatcher
    # Parsers that share a lexer have the same value here.
    lexer_id: int
    # llguidance sets this token's bit when the output may end, or when the parser has failed.
    eos_id: int
    has_ended: bool = False

    def copy(self) -> "Matcher":
        return Matcher(self.parser.deep_copy(), self.lexer_id, self.eos_id, self.has_ended)


class Grammar:
    """One request's compiled grammar. Only one thread may use it at a time."""

    def __init__(self, root: LLMatcher, eos_id: int) -> None:
        self._root = root
        self._eos_id = eos_id
        # These are parser states by output, oldest first. They never compute masks, so a rollback
        # cannot leave a stale one.
        self._snapshots: dict[tuple[int, ...], LLMatcher] = {}

    def start(self, output_ids: Sequence[int]) -> Matcher:
        """Returns the state after these output tokens. `fill_masks` reports any failure."""
        output = tuple(output_ids)
        parser = self._snapshots.get(output) if output else self._root
        if parser is None:
            parser, num_taken = self._nearest(output)
            _consume(parser, output[num_taken:], self._eos_id)
            if not parser.is_error():
                self._remember(output, parser)
        return Matcher(parser.deep_copy(), id(self._root), self._eos_id)

    def _nearest(self, output: tuple[int, ...]) -> tuple[LLMatcher, int]:
        """Returns a new parser that has consumed a prefix of `output`, and the prefix's length."""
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
        # Only the grandparent is dropped, since other beams may still fork from the parent.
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

    The matchers must be distinct and share a tokenizer. A row's end ids are allowed only when its
    output is complete. The mask of a row that has ended or failed is zero. The errors of the failed
    rows are returned.
    """
    if not matchers:
        return {}
    _advance(matchers, new_ids, end_ids)
    # Each thread takes a slice of the list, so this order keeps threads from sharing a lexer.
    order = sorted(range(len(matchers)), key=[matcher.lexer_id for matcher in matchers].__getitem__)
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
            # Failing the parser makes later steps free, and sets the bit that flags its row.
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
    """Allows end ids only in complete rows, even where the grammar would take one as text."""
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
