"""What the prefix cache has for a waiting sequence, and what running ones are about to add."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler_service.kv.sequence_blocks import SequenceBlocks


class Hit(NamedTuple):
    """What one cache kind has of a sequence."""

    # An entry is NO_BLOCK where the block is not needed, or is only on the host.
    table: list[int]
    # This maps the table's indices to the host blocks that must be copied back.
    on_host: dict[int, int]


@dataclass(slots=True)
class PrefixMatch:
    """A cached prefix of whole blocks. It is valid only until the pools next change."""

    num_tokens: int
    max_tokens: int  # that the match was allowed to cover
    # The encoder must run over this many tokens if the sequence starts.
    num_encoder_tokens: int
    must_encode: bool
    # This is the first block that the sequence could have reused and did not find.
    next_hash: bytes | None
    # Any of these state snapshots or cross-attention blocks would have saved it work too.
    wanted_hashes: Sequence[bytes] = ()
    # Its first chunk may have to reach this position, and so needs blocks for that many tokens.
    first_chunk_end: int = 0
    hits: list[Hit] = field(default_factory=list)  # by cache kind


class PendingPrefixes:
    """What running sequences are about to cache, which a waiting one need not compute again."""

    def __init__(self, sequences: Iterable[SequenceBlocks] = ()) -> None:
        self._next_hashes: set[bytes] = set()
        self._promised_hashes: set[bytes] = set()
        for blocks in sequences:
            self.add(blocks)

    def add(self, blocks: SequenceBlocks) -> None:
        if blocks.num_published < len(blocks.hashes):
            self._next_hashes.add(blocks.hashes[blocks.num_published])
        self._promised_hashes.update(blocks.promised_hashes)

    def would_extend(self, match: PrefixMatch) -> bool:
        return match.next_hash in self._next_hashes or not self._promised_hashes.isdisjoint(
            match.wanted_hashes
        )
