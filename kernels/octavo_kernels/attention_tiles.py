"""Cuts a step's attention into tiles of work, on the host.

A row with several queries is cut by query. A row with one is cut by context, so that a
few long rows still fill the GPU. The cuts need only upper bounds on the context lengths.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

Ints = NDArray[np.int32]

MAX_SPLITS = 128
_MIN_SPLIT_TOKENS = 64
_DECODE_PROGRAMS_PER_SM = 8


@dataclass(frozen=True)
class TileShape:
    query_rows: int  # queries times the heads that share a KV head
    keys: int
    num_warps: int
    num_stages: int


@cache
def tile_shapes(
    heads_per_kv_head: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[TileShape, TileShape]:
    """The prefill and decode shapes: tuned on Hopper, and within 64 KiB of shared memory else."""
    least_rows = max(16, 1 << (heads_per_kv_head - 1).bit_length())
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    head_bytes = head_dim * dtype.itemsize
    if dtype == torch.float32 or head_bytes > 256:
        return TileShape(max(32, least_rows), 16, 4, 2), TileShape(least_rows, 16, 4, 2)
    if is_hopper:
        return TileShape(max(128, least_rows), 128, 8, 3), TileShape(least_rows, 64, 4, 2)
    return TileShape(max(64, least_rows), 32, 4, 2), TileShape(least_rows, 32, 4, 2)


@dataclass(frozen=True)
class HostTiles:
    """The live entries of `AttentionTiles`."""

    prefill: Ints
    decode: Ints
    merges: Ints


class TilePlanner:
    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        heads_per_kv_head = num_heads // num_kv_heads
        prefill, _ = tile_shapes(heads_per_kv_head, head_dim, dtype, device)
        self.queries_per_tile = prefill.query_rows // heads_per_kv_head
        num_sms = 1
        if device.type == "cuda":
            num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        # A step has at most this many decode tiles beyond one for each row.
        self.max_splits = min(max(num_sms * _DECODE_PROGRAMS_PER_SM // num_kv_heads, 4), MAX_SPLITS)

    def plan(self, query_lens: Ints, context_lens: Ints) -> HostTiles:
        # The longest work goes first, so that the short fills the gaps at the end.
        rows = np.argsort(-context_lens, kind="stable")
        is_decode = query_lens[rows] == 1
        decode, merges = self._by_context(rows[is_decode], context_lens)
        return HostTiles(self._by_query(rows[~is_decode], query_lens, context_lens), decode, merges)

    def _by_query(self, rows: NDArray[np.intp], query_lens: Ints, context_lens: Ints) -> Ints:
        counts = -(-query_lens[rows] // self.queries_per_tile)
        tile_rows, indices, _ = _expand(rows, counts)
        first_queries = indices * self.queries_per_tile
        order = np.argsort((query_lens - context_lens)[tile_rows] - first_queries, kind="stable")
        return _entries(tile_rows[order], first_queries[order], 0, 1)

    def _by_context(self, rows: NDArray[np.intp], context_lens: Ints) -> tuple[Ints, Ints]:
        lengths = context_lens[rows]
        split_tokens = max(-(-int(lengths.sum()) // self.max_splits), _MIN_SPLIT_TOKENS)
        counts = -(-lengths // split_tokens)
        tile_rows, splits, first_tiles = _expand(rows, counts)
        is_split = counts > 1
        return (
            _entries(tile_rows, 0, splits, counts.repeat(counts)),
            _entries(rows[is_split], first_tiles[is_split], 0, counts[is_split]),
        )


_Index = NDArray[np.intp]


def _expand(rows: _Index, counts: Ints) -> tuple[_Index, _Index, _Index]:
    """Each tile's row, each tile's index within its row, and each row's first tile."""
    firsts = counts.cumsum() - counts
    return rows.repeat(counts), np.arange(counts.sum()) - firsts.repeat(counts), firsts


def _entries(rows: _Index, *columns: _Index | Ints | int) -> Ints:
    entries = np.empty((len(rows), 4), np.int32)
    for index, column in enumerate((rows, *columns)):
        entries[:, index] = column
    return entries
