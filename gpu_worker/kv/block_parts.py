"""Says which bytes of a block each rank holds, under tensor and pipeline parallelism."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.distributed.link import Bytes
from gpu_worker.distributed.shard import Shard


class Piece(NamedTuple):
    """Says where a run of a rank's block lies in the whole block."""

    start: int  # the byte at which a tensor starts in the whole block
    shape: tuple[int, ...]  # of that tensor, with bytes on the last axis
    own: tuple[slice | list[int], ...]  # the rank's part of it

    @property
    def own_shape(self) -> tuple[int, ...]:
        return np.broadcast_to(0, self.shape)[self.own].shape

    @property
    def num_bytes(self) -> int:
        return math.prod(self.own_shape)

    def tensor(self, blocks: Bytes) -> Bytes:
        """Returns a view of the tensor in each of some whole blocks, which are [blocks, bytes]."""
        return blocks[:, self.start : self.start + math.prod(self.shape)].reshape(-1, *self.shape)


def pieces_of(group: CacheGroup, shard: Shard, num_layers: int) -> list[Piece]:
    """Lists the runs of a rank's block in order. A KV block is one run, or none."""
    if group.states:
        return _state_pieces(group, shard)
    own, heads = shard.layers(num_layers), shard.share(group.pool.shape[3])
    places = [place for place, layer in enumerate(group.layers) if layer in own]
    if not places:
        return []
    shape = (*group.pool.shape[1:4], group.pool[0, 0, 0, 0].nbytes)
    layers = slice(places[0], places[-1] + 1)
    return [Piece(0, shape, (layers, slice(None), slice(heads.start, heads.stop)))]


def _state_pieces(group: CacheGroup, shard: Shard) -> list[Piece]:
    pieces, start = [], 0
    for state in group.states:
        axis, num_bytes = state.split_axis, state.num_bytes(group.dtype)
        num_outer, size = math.prod(state.sizes[:axis]), state.sizes[axis]
        runs = shard.runs(state.sections or [size]) if axis else [slice(None)]
        own = [place for run in runs for place in range(size)[run]]
        shape = (num_outer, size, num_bytes // (num_outer * size))
        pieces.append(Piece(start, shape, (slice(None), own)))
        start += num_bytes
    return pieces


def matching_runs(own: list[Piece], sources: Sequence[list[Piece]]) -> dict[int, NDArray[np.int64]]:
    """Finds a rank's part of a block among the parts of another worker's ranks.

    For each of those that it must read, this gives rows of [own offset, their offset, bytes].
    """
    found: dict[int, list[NDArray[np.int64]]] = {}
    located = [_cell_offsets(pieces) for pieces in sources]
    for piece, offsets in zip(own, _cell_offsets(own).values(), strict=True):
        is_wanted, cell_bytes = offsets >= 0, piece.shape[-1]
        for rank, theirs in enumerate(it.get(piece.start) for it in located):
            if theirs is None or not (is_here := is_wanted & (theirs >= 0)).any():
                continue
            # If several ranks hold the same KV head, only the first is read.
            is_wanted &= ~is_here
            pairs = np.stack([offsets[is_here], theirs[is_here]], axis=1)
            is_start = np.append(True, (np.diff(pairs, axis=0) != cell_bytes).any(axis=1))
            sizes = np.diff(np.flatnonzero(is_start), append=len(pairs)) * cell_bytes
            found.setdefault(rank, []).append(np.column_stack([pairs[is_start], sizes]))
    return {rank: np.concatenate(runs) for rank, runs in found.items()}


def _cell_offsets(pieces: list[Piece]) -> dict[int, NDArray[np.int64]]:
    """Maps each tensor's start to where its cells lie in a rank's part, with -1 for the absent.

    A cell is the tensor's last axis, which is never split.
    """
    located, first = {}, 0
    for piece in pieces:
        *counts, cell_bytes = piece.own_shape
        offsets = np.full(piece.shape[:-1], -1, np.int64)
        offsets[piece.own] = first + cell_bytes * np.arange(math.prod(counts)).reshape(counts)
        located[piece.start] = offsets.reshape(-1)
        first += piece.num_bytes
    return located
