"""Records the changes to one worker's cache, and encodes them as KV events."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from octavo_api.v1 import kv_pb2 as pb
from octavo_api.wire.columns import unpack_ints
from scheduler_service.kv.prefix_index import Contents

# An event describes a block by its hash, contents, cache level and priority.
BlockState = tuple[bytes, Contents, int, int]

_BATCH_BYTES = 1 << 20
_BLOCK_BYTES = 128


class EventLog:
    """Changes are recorded only while `is_on`, because a new reader is sent the whole cache."""

    def __init__(self, windows: list[int], tokens_per_block: int, has_tokens: bool) -> None:
        self.is_on = False
        self.next_event_id = 1
        self._windows = windows
        self._has_tokens = has_tokens
        self._batch_size = _BATCH_BYTES // (_BLOCK_BYTES + has_tokens * 3 * tokens_per_block)
        # Each change has its group, the type of its event, and that type's details.
        self._changes: list[tuple[int, str, Any]] = []

    def stored(self, group: int, state: BlockState) -> None:
        self._changes.append((group, "stored", state))

    def removed(self, group: int, block_hash: bytes) -> None:
        self._changes.append((group, "removed", block_hash))

    def updated(
        self, group: int, block_hash: bytes, old: tuple[int, int], new: tuple[int, int]
    ) -> None:
        """Records that a block went from one (cache level, priority) pair to another."""
        self._changes.append((group, "updated", (block_hash, *old, *new)))

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    def net_changes(self) -> tuple[list[tuple[int, bytes]], list[tuple[int, bytes]]]:
        """Lists, by group and hash, the blocks that the changes leave cached, and the others."""
        is_cached = {
            (group, details[0] if kind == "stored" else details): kind == "stored"
            for group, kind, details in self._changes
            if kind != "updated"
        }
        stored = [key for key, it in is_cached.items() if it]
        return stored, [key for key, it in is_cached.items() if not it]

    def clear(self) -> None:
        self._changes = []

    def take(self) -> list[pb.KvEventBatch]:
        changes, self._changes = self._changes, []
        batches = list(self._batches(changes))
        for batch in batches:
            for event in batch.events:
                event.event_id = self.next_event_id
                self.next_event_id += 1
            batch.next_event_id = self.next_event_id
        return batches

    def describe(self, states: Iterable[tuple[int, BlockState]]) -> Iterator[pb.KvEventBatch]:
        """Encodes (group, block) pairs as stored events that have no event ids."""
        return self._batches((group, "stored", state) for group, state in states)

    def _batches(self, changes: Iterable[tuple[int, str, Any]]) -> Iterator[pb.KvEventBatch]:
        changes = iter(changes)
        while some := list(islice(changes, self._batch_size)):
            batch = pb.KvEventBatch()
            for (group, kind), run in groupby(some, itemgetter(0, 1)):
                event = batch.events.add(group=group, window_tokens=self._windows[group])
                self._fill(event, kind, [change[2] for change in run])
            yield batch

    def _fill(self, event: pb.KvEvent, kind: str, details: list[Any]) -> None:
        if kind == "removed":
            event.removed.hashes.extend(details)
        elif kind == "updated":
            for block_hash, old_level, old_priority, level, priority in details:
                event.updated.updates.add(
                    hash=block_hash,
                    old_cache_level=old_level,
                    old_priority=old_priority,
                    cache_level=level,
                    priority=priority,
                )
        else:
            for block_hash, (parent, _, tokens, adapter_digest), level, priority in details:
                event.stored.blocks.add(
                    hash=block_hash,
                    parent_hash=parent,
                    num_tokens=len(tokens) // 4,
                    token_ids=unpack_ints(tokens).tolist() if self._has_tokens else None,
                    adapter_digest=adapter_digest,
                    cache_level=level,
                    priority=priority,
                )
