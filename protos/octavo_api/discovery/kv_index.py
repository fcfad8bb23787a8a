"""An index of the blocks in workers' prefix caches, which is rebuilt from their KV events."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field

from octavo_api.v1 import kv_pb2 as pb
from octavo_api.wire.limits import KV_EVENT_FORMAT_VERSION


class KvEventError(Exception):
    """A batch of events does not follow from the batches before it."""


@dataclass(slots=True)
class WorkerCache:
    epoch: int
    layout: pb.KvCreated
    next_event_id: int
    blocks: dict[tuple[int, bytes], pb.KvBlock] = field(default_factory=dict)  # by group and hash


class KvIndex:
    """Applies KV events. `workers` has each worker whose cache is known, as of its last batch."""

    def __init__(self) -> None:
        self.workers: dict[str, WorkerCache] = {}
        # These are the snapshots that have not ended, each with the number of its next part.
        self._unfinished: dict[str, tuple[WorkerCache, int]] = {}

    def apply(self, batch: pb.KvEventBatch) -> None:
        """Updates the index, or raises KvEventError if the batch does not follow from the last.

        After an error the worker is unknown until its next snapshot, unless the batch was from an
        old epoch.
        """
        worker = batch.worker
        known = self._unfinished[worker][0] if worker in self._unfinished else None
        if (known := known or self.workers.get(worker)) and batch.epoch < known.epoch:
            raise KvEventError(f"{worker}: epoch {batch.epoch} is older than {known.epoch}")
        try:
            if batch.format_version != KV_EVENT_FORMAT_VERSION:
                raise KvEventError(f"format version {batch.format_version} is unknown")
            if batch.is_closed:
                self.forget(worker)
            elif batch.HasField("snapshot_part"):
                self._apply_snapshot_part(batch)
            else:
                self._apply_changes(batch)
        except KvEventError as error:
            self.forget(worker)
            raise KvEventError(f"{worker}: {error}") from None

    def forget(self, worker: str) -> None:
        self.workers.pop(worker, None)
        self._unfinished.pop(worker, None)

    def cached_tokens(self, worker: str, hashes: Sequence[bytes]) -> int:
        """Returns how many tokens of a prompt the worker has in full blocks, on the device or host.

        Hash the prompt without its last token, which is always computed.
        """
        if (cache := self.workers.get(worker)) is None:
            return 0
        lengths = set(range(len(hashes) + 1))
        for group, layers in enumerate(cache.layout.groups):
            if layers.kind != pb.CACHE_KIND_EMPTY:
                lengths.intersection_update(_usable_lengths(cache, group, hashes))
        return max(lengths) * cache.layout.tokens_per_block

    def _apply_snapshot_part(self, batch: pb.KvEventBatch) -> None:
        if batch.HasField("created"):
            cache = WorkerCache(batch.epoch, copy(batch.created), batch.next_event_id)
            self._unfinished[batch.worker] = cache, 0
        if batch.worker not in self._unfinished:
            raise KvEventError("a snapshot's first part is missing")
        cache, part = self._unfinished.pop(batch.worker)
        if (batch.epoch, batch.snapshot_part) != (cache.epoch, part):
            raise KvEventError(f"part {part} of a snapshot is missing")
        for event in batch.events:
            _change(cache, event)
        if batch.ends_snapshot:
            cache.next_event_id = batch.next_event_id
            self.workers[batch.worker] = cache
        else:
            self._unfinished[batch.worker] = cache, part + 1

    def _apply_changes(self, batch: pb.KvEventBatch) -> None:
        if batch.worker in self._unfinished:
            raise KvEventError("a snapshot's last part is missing")
        cache = self.workers.get(batch.worker)
        if cache is None or cache.epoch != batch.epoch:
            raise KvEventError(f"the snapshot of epoch {batch.epoch} is missing")
        for event in batch.events:
            _require_next(cache, event.event_id)
            _change(cache, event)
            cache.next_event_id += 1
        _require_next(cache, batch.next_event_id)


def _require_next(cache: WorkerCache, event_id: int) -> None:
    if event_id != cache.next_event_id:
        raise KvEventError(f"event {cache.next_event_id} is missing; the next is {event_id}")


def _change(cache: WorkerCache, event: pb.KvEvent) -> None:
    blocks, group = cache.blocks, event.group
    for block in event.stored.blocks:
        # A reference to part of a message would keep all of it in memory.
        blocks[group, block.hash] = copy(block)
    try:
        for block_hash in event.removed.hashes:
            del blocks[group, block_hash]
        for update in event.updated.updates:
            block = blocks[group, update.hash]
            block.cache_level, block.priority = update.cache_level, update.priority
    except KeyError:
        raise KvEventError(f"event {event.event_id} names a block that is not cached") from None


def _usable_lengths(cache: WorkerCache, group: int, hashes: Sequence[bytes]) -> Iterator[int]:
    """Yields each prefix length, in blocks, for which the group has all that attention reads."""
    size, layers = cache.layout.tokens_per_block, cache.layout.groups[group]
    last_miss = -1
    yield 0
    for index, block_hash in enumerate(hashes):
        if (group, block_hash) not in cache.blocks:
            if not layers.window_tokens or index * size < layers.sink_tokens:
                return
            last_miss = index
        first_seen = (index + 1) * size - layers.window_tokens + 1
        if last_miss < max(first_seen // size, 0):
            yield index + 1
