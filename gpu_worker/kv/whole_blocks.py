"""Host blocks as one rank would hold them, put together from every rank's part at rank 0."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.distributed.calls import Calls
from gpu_worker.distributed.link import Bytes, Frame, Kind
from gpu_worker.distributed.shard import Shard
from gpu_worker.distributed.world import World
from gpu_worker.kv.host_pool import HostPool
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints


class _Piece(NamedTuple):
    """Says where a run of a rank's block lies in the whole block."""

    start: int  # the byte at which a tensor starts in the whole block
    shape: tuple[int, ...]  # of that tensor, with bytes on the last axis
    own: tuple[slice | list[int], ...]  # the rank's part of it

    @property
    def own_shape(self) -> tuple[int, ...]:
        return np.broadcast_to(0, self.shape)[self.own].shape

    def tensor(self, blocks: Bytes) -> Bytes:
        """Returns a view of the tensor in each of some whole blocks, which are [blocks, bytes]."""
        return blocks[:, self.start : self.start + math.prod(self.shape)].reshape(-1, *self.shape)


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
            {it.rank: pieces for it in shards if (pieces := _pieces(group, it, num_layers))}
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
                size = math.prod(piece.own_shape)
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


def _pieces(group: CacheGroup, shard: Shard, num_layers: int) -> list[_Piece]:
    """Lists the runs of a rank's block in order. A KV block is one run, or none."""
    if group.states:
        return _state_pieces(group, shard)
    own, heads = shard.layers(num_layers), shard.share(group.pool.shape[3])
    places = [place for place, layer in enumerate(group.layers) if layer in own]
    if not places:
        return []
    shape = (*group.pool.shape[1:4], group.pool[0, 0, 0, 0].nbytes)
    layers = slice(places[0], places[-1] + 1)
    return [_Piece(0, shape, (layers, slice(None), slice(heads.start, heads.stop)))]


def _state_pieces(group: CacheGroup, shard: Shard) -> list[_Piece]:
    pieces, start = [], 0
    for state in group.states:
        axis, num_bytes = state.split_axis, state.num_bytes(group.dtype)
        num_outer, size = math.prod(state.sizes[:axis]), state.sizes[axis]
        runs = shard.runs(state.sections or [size]) if axis else [slice(None)]
        own = [place for run in runs for place in range(size)[run]]
        shape = (num_outer, size, num_bytes // (num_outer * size))
        pieces.append(_Piece(start, shape, (slice(None), own)))
        start += num_bytes
    return pieces


def _request(group: int, block_ids: Sequence[int]) -> bytes:
    request = worker_pb2.ReadBlocksRequest(group=group, host_block_ids=pack_ints(block_ids))
    return request.SerializeToString()
