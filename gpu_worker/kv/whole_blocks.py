"""Host blocks as one rank would hold them, put together from every rank's part at rank 0."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.distributed.calls import Calls
from gpu_worker.distributed.link import Bytes, Frame, Kind
from gpu_worker.distributed.shard import Shard
from gpu_worker.distributed.world import World
from gpu_worker.kv.host_pool import HostPool
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints

# This indexes [blocks, layers, 2, KV heads, a head's bytes].
_Index = tuple[slice, slice, slice, slice]


def read_part(pool: HostPool, block_ids: Sequence[int]) -> Bytes:
    return np.concatenate([np.frombuffer(pool.block(it), np.uint8) for it in block_ids])


def write_part(pool: HostPool, block_ids: Sequence[int], data: Bytes) -> None:
    for block_id, block in zip(block_ids, data.reshape(len(block_ids), -1), strict=True):
        np.frombuffer(pool.block(block_id), np.uint8)[:] = block


class WholeBlocks:
    """Ids must be valid, and no transfer may be touching their blocks."""

    def __init__(
        self, world: World, calls: Calls, pools: Sequence[HostPool], groups: Sequence[CacheGroup]
    ) -> None:
        """`pools` are rank 0's own, and `groups` are the whole model's."""
        self.block_bytes = [group.pool[0].nbytes for group in groups]
        self._links = world.bulk_links
        self._calls = calls
        self._pools = pools
        self._shapes = [group.pool.shape[1:4] for group in groups]
        num_layers = sum(len(group.layers) for group in groups)
        shards = [world.shard.of_rank(rank) for rank in range(world.place.size)]
        # These are by group and rank. A rank that has none of a group's layers is left out.
        self._indices = [
            {it.rank: index for it in shards if (index := _index(group, it, num_layers))}
            for group in groups
        ]
        self._thread = ThreadPoolExecutor(1, "whole")

    def read(self, group: int, block_ids: Sequence[int]) -> Bytes:
        """Returns the blocks' bytes, one block after another."""
        indices = self._indices[group]
        whole = np.empty(len(block_ids) * self.block_bytes[group], np.uint8)
        # If several ranks hold the same KV head, only one of them is read.
        holders = {(it[1].start, it[3].start): rank for rank, it in reversed(indices.items())}
        frame = Frame(Kind.READ_BLOCKS, _request(group, block_ids))
        answers = {r: self._calls.start(self._links[r], frame) for r in holders.values() if r}
        blocks = whole.reshape(len(block_ids), *self._shapes[group], -1)
        for rank in sorted(holders.values()):
            part = answers[rank].result() if rank else read_part(self._pools[group], block_ids)
            target = blocks[indices[rank]]
            target[:] = part.reshape(target.shape)
        return whole

    def write(self, group: int, block_ids: Sequence[int], whole: Bytes) -> None:
        blocks = whole.reshape(len(block_ids), *self._shapes[group], -1)
        request, answers = _request(group, block_ids), []
        for rank, index in reversed(self._indices[group].items()):
            part = blocks[index].flatten()
            if rank:
                frame = Frame(Kind.WRITE_BLOCKS, request, part)
                answers.append(self._calls.start(self._links[rank], frame))
            else:
                write_part(self._pools[group], block_ids, part)
        for answer in answers:
            answer.result()

    def start_reading(self, group: int, block_ids: Sequence[int]) -> Future[Bytes]:
        return self._thread.submit(self.read, group, block_ids)

    def start_writing(self, group: int, block_ids: Sequence[int], whole: Bytes) -> Future[None]:
        return self._thread.submit(self.write, group, block_ids, whole)

    def reset(self) -> None:
        """Waits for the last lease's writes, which could land in the next one's blocks."""
        self._thread.submit(lambda: None).result()


def _index(group: CacheGroup, shard: Shard, num_layers: int) -> _Index | None:
    own, heads = shard.layers(num_layers), shard.share(group.pool.shape[3])
    places = [place for place, layer in enumerate(group.layers) if layer in own]
    if not places:
        return None
    layers = slice(places[0], places[-1] + 1)
    return slice(None), layers, slice(None), slice(heads.start, heads.stop)


def _request(group: int, block_ids: Sequence[int]) -> bytes:
    request = worker_pb2.ReadBlocksRequest(group=group, host_block_ids=pack_ints(block_ids))
    return request.SerializeToString()
