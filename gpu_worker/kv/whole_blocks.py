"""Host blocks as one rank would hold them, put together from every rank's part at rank 0."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.distributed.calls import Calls
from gpu_worker.distributed.link import Bytes, Frame, Kind
from gpu_worker.distributed.world import World
from gpu_worker.kv.block_parts import pieces_of
from gpu_worker.kv.host_pool import HostPool
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints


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
        num_layers = sum(len(group.layers) for group in groups)
        shards = [world.shard.of_rank(rank) for rank in range(world.place.size)]
        # These are by group and rank. A rank that has none of a group's layers is left out.
        self._pieces = [
            {it.rank: pieces for it in shards if (pieces := pieces_of(group, it, num_layers))}
            for group in groups
        ]
        self._thread = ThreadPoolExecutor(1, "whole")

    def read(self, group: int, block_ids: Sequence[int]) -> Bytes:
        """Returns the blocks' bytes, one block after another."""
        pieces = self._pieces[group]
        blocks = np.empty((len(block_ids), self.block_bytes[group]), np.uint8)
        # If several ranks hold the same KV head, only one of them is read.
        ranks = [rank for rank, own in pieces.items() if own != pieces.get(rank - 1)]
        frame = Frame(Kind.READ_BLOCKS, _request(group, block_ids))
        answers = {rank: self._calls.start(self._links[rank], frame) for rank in ranks if rank}
        for rank in ranks:
            data = answers[rank].result() if rank else read_part(self._pools[group], block_ids)
            rest = data.reshape(len(block_ids), -1)
            for piece in pieces[rank]:
                size = piece.num_bytes
                own, rest = rest[:, :size], rest[:, size:]
                piece.tensor(blocks)[:, *piece.own] = own.reshape(-1, *piece.own_shape)
        return blocks.reshape(-1)

    def write(self, group: int, block_ids: Sequence[int], whole: Bytes) -> None:
        blocks = whole.reshape(len(block_ids), -1)
        request, answers = _request(group, block_ids), []
        for rank, pieces in reversed(self._pieces[group].items()):
            runs = [it.tensor(blocks)[:, *it.own].reshape(len(blocks), -1) for it in pieces]
            part = np.concatenate(runs, axis=1).reshape(-1)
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


def _request(group: int, block_ids: Sequence[int]) -> bytes:
    request = worker_pb2.ReadBlocksRequest(group=group, host_block_ids=pack_ints(block_ids))
    return request.SerializeToString()
