"""The blocks of one cache group."""

from collections.abc import Iterable, Sequence

from scheduler_service.kv.block_queue import BlockQueue


class BlockPool:
    """A block is in exactly one of four states:

    - owned by one or more sequences;
    - draining: unowned, but a step in flight may still touch it;
    - evictable: unowned, and holding a prefix that can be reused;
    - empty.

    Each hash covers its parent's, so the map from hashes to blocks is the prefix tree.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.num_allocations = self.num_evictions = 0
        self._num_owners = [0] * num_blocks
        self._last_steps = [0] * num_blocks
        self._hashes: list[bytes | None] = [None] * num_blocks
        # By a hash's first byte: one table would stall a step whenever Python rebuilt it.
        self._by_hash: list[dict[bytes, int]] = [{} for _ in range(256)]
        self._empty = list(reversed(range(num_blocks)))
        # Both in order of release.
        self._draining: dict[int, None] = {}
        self._evictable = BlockQueue(num_blocks)
        self._finished_step = 0

    @property
    def num_free(self) -> int:
        return len(self._empty) + self._evictable.length

    @property
    def num_draining(self) -> int:
        return len(self._draining)

    @property
    def num_cached(self) -> int:
        return sum(map(len, self._by_hash))

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for block_hash in hashes:
            block = self._by_hash[block_hash[0]].get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def num_free_among(self, cached_blocks: Iterable[int]) -> int:
        return sum(not (self._num_owners[b] or b in self._draining) for b in cached_blocks)

    def is_shared(self, block: int) -> bool:
        return self._num_owners[block] > 1

    def share(self, cached_blocks: Iterable[int]) -> None:
        for block in cached_blocks:
            if block in self._draining:
                del self._draining[block]
            elif not self._num_owners[block]:
                self._evictable.remove(block)
            self._num_owners[block] += 1

    def allocate(self, count: int) -> list[int]:
        """Takes empty blocks first, and then evicts the least recently released."""
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._num_owners[block] = 1
        self.num_allocations += count
        return blocks

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offers a written block for reuse, unless an equal one is on offer."""
        if self._by_hash[block_hash[0]].setdefault(block_hash, block) == block:
            self._hashes[block] = block_hash

    def release(self, blocks: Sequence[int], last_step: int) -> None:
        """Gives up one sequence's blocks, which steps up to `last_step` may touch."""
        # Tail first, so that leaves are evicted before their parents.
        for block in reversed(blocks):
            self._num_owners[block] -= 1
            if last_step > self._last_steps[block]:
                self._last_steps[block] = last_step
            if self._num_owners[block]:
                continue
            if self._last_steps[block] > self._finished_step:
                self._draining[block] = None
            else:
                self._free(block)

    def finish_step(self, step_number: int) -> None:
        self._finished_step = step_number
        for block in [b for b in self._draining if self._last_steps[b] <= step_number]:
            del self._draining[block]
            self._free(block)

    def check(self, owned: Iterable[int]) -> None:
        """Asserts the invariants, given every sequence's blocks."""
        counts = [0] * self.num_blocks
        for block in owned:
            counts[block] += 1
        assert counts == self._num_owners, "owner counts are wrong"
        unowned = sorted([*self._empty, *self._evictable, *self._draining])
        assert unowned == [b for b, n in enumerate(counts) if not n], "a block is lost or doubled"
        assert len(unowned) == self.num_free + self.num_draining, "free blocks are miscounted"
        offered = {h: b for shard in filter(None, self._by_hash) for h, b in shard.items()}
        assert offered == {h: b for b, h in enumerate(self._hashes) if h}, "stale hashes"
        assert all(self._hashes[b] for b in self._evictable), "an evictable block has no hash"
        assert not any(self._hashes[b] for b in self._empty), "an empty block has a hash"

    def _free(self, block: int) -> None:
        if self._hashes[block] is None:
            self._empty.append(block)
        else:
            self._evictable.append(block)

    def _evict(self) -> int:
        block = self._evictable.pop_first()
        self.num_evictions += 1
        block_hash, self._hashes[block] = self._hashes[block], None
        assert block_hash is not None
        del self._by_hash[block_hash[0]][block_hash]
        return block
