"""The cache of recurrent layers: snapshots of a sequence's state at a few block boundaries."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler_service.kv.group import CacheGroup
from scheduler_service.kv.kinds.base import CacheKind, HasBlock
from scheduler_service.kv.match import Hit, PrefixMatch
from scheduler_service.kv.sequence_blocks import NO_BLOCK, SequenceBlocks

# A snapshot can be as large as the KV of thousands of tokens, so one that would save fewer tokens
# than this over the snapshot before it is not taken.
SNAPSHOT_SPACING_TOKENS = 64
# An output's state is saved this often. A next turn computes at most so many tokens again.
OUTPUT_SPACING_TOKENS = 96
# A prompt's snapshot stays this far from its end, because a chat template may render the last few
# tokens (such as an opening "<think>") differently once they are history.
PROMPT_TAIL_TOKENS = 8
# Looking through the waiting sequences at every short chunk would cost more than the chunk.
_TOKENS_PER_LOOK = 256


class _Save(NamedTuple):
    step: int
    length: int
    block: int


@dataclass(slots=True)
class _Snapshots:
    """The snapshots of one running sequence. Lengths count blocks."""

    start: int  # the cached prefix that it continued from
    # The last token is always computed, so no prompt could reuse a snapshot past this length.
    longest: int
    wanted: set[int] = field(default_factory=set)
    # The prompt's chunks end at these lengths, in order, so that the state there can be saved.
    stops: deque[int] = field(default_factory=deque)
    # A snapshot past `longest` is of the output, and replaces the one before.
    next_in_output: int = 0
    next_look: int = 0  # in tokens
    saves_in_flight: deque[_Save] = field(default_factory=deque)
    latest_in_output: _Save | None = None


class StateCache(CacheKind):
    """A snapshot is a window of one block: it is all that is needed to continue from its prefix.

    The live state stays in the sequence's slot. A block here holds a copy of it, named by the hash
    of the last block of tokens that it has seen. Snapshots are taken at the end of a public prefix,
    where a prompt forks from a cached or a waiting one, near the end of a prompt, and near the end
    of an output. They never hold a sequence up: if no block is free, the snapshot is left out.
    """

    allows_partial_reuse = False
    follows_steps = True

    def __init__(self, group: CacheGroup, root_hash: bytes, history: CacheGroup) -> None:
        """`history` is a paged group, whose hashes tell which prefixes have been seen before."""
        super().__init__(group, root_hash)
        self._history = history
        self._spacing = -(-SNAPSHOT_SPACING_TOKENS // self._size)
        self._output_spacing = max(OUTPUT_SPACING_TOKENS // self._size, 1)
        self._running: dict[SequenceBlocks, _Snapshots] = {}

    def needed(self, length: int) -> Iterable[int]:
        return range(length)[-1:]

    def longest(self, hashes: Sequence[bytes], limit: int, has: HasBlock) -> int:
        return _last_found(hashes, 0, limit, has)

    def match(self, blocks: SequenceBlocks, match: PrefixMatch) -> Hit:
        """Also finds the fork: the end of the longest prefix that an earlier sequence had."""
        hashes, length = blocks.hashes, match.num_tokens // self._size
        limit = match.max_tokens // self._size
        fork = _last_found(hashes, length, limit, self._history.has)
        match.next_hash = hashes[fork] if fork < limit else None
        match.wanted_hashes = hashes[length:fork]
        return super().match(blocks, match)

    def num_to_start(self, match: PrefixMatch, num_tokens: int) -> int:
        return 0

    def start(
        self, blocks: SequenceBlocks, match: PrefixMatch, num_cached: int, num_tokens: int
    ) -> None:
        length, size = num_cached // self._size, self._size
        own = self._running[blocks] = _Snapshots(length, (num_tokens - 1) // size)
        fork = length + len(match.wanted_hashes)
        prompt_end = max((num_tokens - PROMPT_TAIL_TOKENS) // size, 1)
        public_end = min(blocks.num_public_blocks, own.longest)
        self.add_stops(blocks, (public_end, fork, prompt_end), num_cached)
        blocks.snapshot_lengths = (length,) if length else ()

    def take_look(self, blocks: SequenceBlocks, position: int) -> bool:
        """Tells whether a prefill is due to look for waiting forks, and if so counts the look."""
        own = self._running.get(blocks)
        if own is None or position < own.next_look:
            return False
        own.next_look = position + _TOKENS_PER_LOOK
        return True

    def add_stops(self, blocks: SequenceBlocks, lengths: Iterable[int], position: int) -> None:
        """Asks for snapshots at these lengths of a prompt that is scheduled up to `position`."""
        own = self._running[blocks]
        own.wanted.update(lengths)
        while own.stops:
            blocks.withdraw_promise(blocks.hashes[own.stops.pop() - 1])
        last = own.start
        for stop in sorted(own.wanted):
            if (last + self._spacing if last else 1) <= stop <= own.longest:
                last = stop
                if stop * self._size > position and not self.group.has(blocks.hashes[stop - 1]):
                    own.stops.append(stop)
        own.next_in_output = max(last + self._output_spacing if last else 1, own.longest + 1)
        blocks.promised_hashes += tuple(blocks.hashes[stop - 1] for stop in own.stops)

    def fork(self, parent: SequenceBlocks, child: SequenceBlocks) -> list[int]:
        """A beam gets its state from its parent's slot, and takes no snapshots."""
        return []

    def next_stop(self, blocks: SequenceBlocks) -> int | None:
        """Returns the position at which the sequence's next chunk of prompt must end, if any."""
        own = self._running.get(blocks)
        return own.stops[0] * self._size if own and own.stops else None

    def next_output_save(self, blocks: SequenceBlocks, position: int) -> int | None:
        """Returns the first position from this one on at which an output's state would be saved."""
        own = self._running.get(blocks)
        return max(own.next_in_output, -(-position // self._size)) * self._size if own else None

    def restore(self, blocks: SequenceBlocks, step: int) -> int | None:
        """Returns the snapshot that the sequence's first step must copy to its slot, if any."""
        table = blocks.tables[self.index]
        if not table or (block := table[-1]) == NO_BLOCK:
            return None
        self.pool.release([block], step)
        table[-1] = NO_BLOCK
        return block

    def save(self, blocks: SequenceBlocks, end: int, step: int) -> int | None:
        """Returns a block for the state, if a step that ends at that position is to save it."""
        length, num_past = divmod(end, self._size)
        if num_past or not (own := self._running.get(blocks)):
            return None
        pool = self.pool
        if own.stops and own.stops[0] == length:
            own.stops.popleft()
            if not pool.num_free:
                blocks.withdraw_promise(blocks.hashes[length - 1])
                return None
        elif length >= own.next_in_output:
            own.next_in_output = length + self._output_spacing
            # Unfinished outputs leave half of the pool to the snapshots that can be reused now.
            if pool.num_free <= (0 if own.latest_in_output else -(-pool.num_blocks // 2)):
                return None
        else:
            return None
        (block,) = self.group.allocate(1)
        own.saves_in_flight.append(_Save(step, length, block))
        return block

    def advance(self, blocks: SequenceBlocks, token_ids: Sequence[int]) -> None:
        """Caches a prompt's snapshot once it is written, and keeps the output's newest one.

        Where an output ends is not known until steps in flight have taken the state past that
        point. So the state is saved at intervals, and only the last of those is ever cached.
        """
        own = self._running.get(blocks)
        if not (own and own.saves_in_flight):
            return
        if own.saves_in_flight[0].step > self.pool.finished_step:
            return
        save = own.saves_in_flight.popleft()
        if save.length * self._size != blocks.num_written:
            # The step did not end where it was scheduled to, so the state is of another prefix.
            self.pool.release([save.block], 0)
            own.next_in_output = min(own.next_in_output, max(save.length, own.longest + 1))
        elif save.length <= own.longest:
            self._cache(blocks, token_ids, save)
        else:
            if own.latest_in_output:
                self.pool.release([own.latest_in_output.block], 0)
            own.latest_in_output = save
        if save.length <= own.longest:
            blocks.withdraw_promise(blocks.hashes[save.length - 1])

    def finish(self, blocks: SequenceBlocks, token_ids: Sequence[int]) -> None:
        if (own := self._running.get(blocks)) and own.latest_in_output:
            self._cache(blocks, token_ids, own.latest_in_output)
            own.latest_in_output = None

    def release(self, blocks: SequenceBlocks, last_step: int) -> None:
        self.pool.release(self.owned(blocks), last_step)
        self._running.pop(blocks, None)

    def owned(self, blocks: SequenceBlocks) -> list[int]:
        own = self._running.get(blocks)
        saves = (*own.saves_in_flight, own.latest_in_output) if own else ()
        return [*super().owned(blocks), *(save.block for save in saves if save)]

    def _cache(self, blocks: SequenceBlocks, token_ids: Sequence[int], save: _Save) -> None:
        index, size = save.length - 1, self._size
        own_ids = token_ids[index * size : save.length * size]
        contents = blocks.contents(self._root_hash, index, own_ids, size)
        self.group.cache(save.block, blocks.hashes[index], contents, blocks.retention(index, size))
        self.pool.release([save.block], 0)
        blocks.snapshot_lengths += (save.length,)


def _last_found(hashes: Sequence[bytes], least: int, most: int, has: HasBlock) -> int:
    """Returns the greatest length whose last block is found, or `least` if there is none."""
    return next((n for n in range(most, least, -1) if has(hashes[n - 1])), least)
