"""The index of a pool's cached blocks, which prefix caching searches by block hash."""

from collections.abc import Iterable, Iterator

# A cached block is described by its parent's hash, its sibling key (b"" if it cannot be reused in
# part), its packed token ids and its adapter's digest. This is a plain tuple because the garbage
# collector stops tracking those, whereas it would walk every instance of a class.
Contents = tuple[bytes, bytes, bytes, str]

_NONE = -1


class PrefixIndex:
    """Each hash covers its parent's hash, so a map from hashes to blocks is a prefix tree."""

    def __init__(self, num_blocks: int) -> None:
        self.count = 0
        self.hashes: list[bytes] = [b""] * num_blocks
        self.contents: list[Contents] = [(b"", b"", b"", "")] * num_blocks
        # These are sharded by a key's first byte, since resizing one large dict would stall a step.
        self._blocks: list[dict[bytes, int]] = [{} for _ in range(256)]
        self._newest_siblings: list[dict[bytes, int]] = [{} for _ in range(256)]
        self._older = [_NONE] * num_blocks
        self._newer = [_NONE] * num_blocks

    def find(self, block_hash: bytes) -> int | None:
        return self._blocks[block_hash[0]].get(block_hash)

    def siblings(self, key: bytes) -> Iterator[int]:
        """Yields the blocks that continue the same prefix, newest first."""
        block = self._newest_siblings[key[0]].get(key, _NONE)
        while block != _NONE:
            yield block
            block = self._older[block]

    def add(self, block: int, block_hash: bytes, contents: Contents) -> None:
        self._blocks[block_hash[0]][block_hash] = block
        self.hashes[block], self.contents[block] = block_hash, contents
        self.count += 1
        if key := contents[1]:
            newest = self._newest_siblings[key[0]]
            older = self._older[block] = newest.get(key, _NONE)
            self._newer[block], newest[key] = _NONE, block
            if older != _NONE:
                self._newer[older] = block

    def remove(self, block: int) -> None:
        block_hash, self.hashes[block] = self.hashes[block], b""
        del self._blocks[block_hash[0]][block_hash]
        self.count -= 1
        if key := self.contents[block][1]:
            older, newer = self._older[block], self._newer[block]
            if older != _NONE:
                self._newer[older] = newer
            if newer != _NONE:
                self._older[newer] = older
            elif older != _NONE:
                self._newest_siblings[key[0]][key] = older
            else:
                del self._newest_siblings[key[0]][key]

    def check(self) -> None:
        cached = {block_hash: block for block, block_hash in enumerate(self.hashes) if block_hash}
        assert dict(_items(self._blocks)) == cached, "stale hashes"
        assert self.count == len(cached), "cached blocks are miscounted"
        listed = [(b, key) for key, _ in _items(self._newest_siblings) for b in self.siblings(key)]
        keyed = [(block, key) for block in cached.values() if (key := self.contents[block][1])]
        assert sorted(listed) == keyed, "stale siblings"


def _items(shards: Iterable[dict[bytes, int]]) -> Iterator[tuple[bytes, int]]:
    return (item for shard in filter(None, shards) for item in shard.items())
