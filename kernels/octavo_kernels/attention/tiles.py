"""Cuts a step's attention into tiles of work, on the host.

A row with several queries is cut by query, and on Hopper by context too if that leaves few tiles.
A row with one is cut by context, so that a few long rows still fill the GPU, and keys that
several such rows share are read once for all.
Each piece of a row gives a *partial* result. The cuts need only upper bounds on the lengths.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from octavo_kernels.runtime.hardware import count_sms, is_hopper, tile_width
from octavo_kernels.runtime.tensors import PADDING, TILE_WORDS

Ints = NDArray[np.int32]
_Index = NDArray[np.intp]
KvShape = tuple[int, int]  # a layer's number of KV heads, and their size

MAX_SPLITS = 128
_MIN_SPLIT_TOKENS = 64
_DECODE_PROGRAMS_PER_SM = 8
# With two programs on an SM, one computes its softmax while the other uses the tensor cores.
SHARED_PROGRAMS_PER_SM = 2
# The (query, head) rows that one warpgroup of the Hopper prefill kernel computes.
CONSUMER_ROWS = 64
# Prefill tiles are split only while each SM has at most this many, which bounds the partials.
_MOST_SPLIT_WAVES = 6
_MIN_PREFILL_SPLIT_TOKENS = 512
# Starting a split, and writing and merging its result, take as long as reading this many keys.
_SPLIT_COST_TOKENS = 384


@dataclass(frozen=True)
class TileShape:
    query_rows: int  # queries times the heads that share a KV head
    keys: int
    num_warps: int
    num_stages: int


@cache
def tile_shapes(
    heads_per_kv_head: int,
    head_dim: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[TileShape, TileShape]:
    """Returns the tile shapes for prefill and for decode.

    They are tuned for Hopper. On other cards they stay within 64 KiB of shared memory.
    """
    least_rows = tile_width(heads_per_kv_head)
    head_bytes = head_dim * dtype.itemsize
    if dtype == torch.float32 or head_bytes > 256:
        return TileShape(max(32, least_rows), 16, 4, 2), TileShape(least_rows, 16, 4, 2)
    if is_hopper(device):
        # A decode must keep the same number of bytes in flight, however small its heads are.
        decode_keys = 64 if head_bytes <= 128 else 32
        return TileShape(max(64, least_rows), 64, 4, 3), TileShape(least_rows, decode_keys, 2, 2)
    return TileShape(max(64, least_rows), 32, 4, 2), TileShape(least_rows, 32, 4, 2)


def hopper_prefill_rows(head_dim: int, dtype: torch.dtype, device: torch.device) -> int:
    """Returns the (query, head) rows in a Hopper prefill tile, or 0 where there is none."""
    if not is_hopper(device) or dtype == torch.float32:
        return 0
    # Small heads spend more of their time in the softmax, and leave registers for a third consumer.
    return CONSUMER_ROWS * {64: 3, 128: 2, 256: 2}.get(head_dim, 0)


def decode_shape_for_codes(plain: TileShape, num_rows: int) -> TileShape:
    """Adapts a decode tile shape to a quantised cache.

    Only Hopper's shape is tuned. There a single warp is fastest, if it has enough work.
    """
    if plain.num_warps != 2:
        return plain
    return TileShape(plain.query_rows, *((64, 2, 2) if num_rows <= 4 else (32, 1, 3)))


class CascadeSpan(NamedTuple):
    """A run of positions whose KV several decode rows share, which cascade attention reads once.

    A row's spans follow one another from position 0.
    """

    start: int
    end: int
    rows: Ints


@dataclass(frozen=True)
class HostTiles:
    """The live entries of `AttentionTiles`."""

    prefill: Ints
    decode: Ints
    merges: Ints
    shared: Ints
    members: Ints


class TilePlanner:
    """Cuts a step's attention into tiles, each of which is the work of one Triton program."""

    def __init__(
        self,
        num_heads: int,
        kv_shapes: Collection[KvShape],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """One plan serves all of a model's layers, which have the given shapes."""
        query_counts, members, rows, keys = [], [], [], []
        for num_kv_heads, head_dim in kv_shapes:
            group = num_heads // num_kv_heads
            prefill, decode = tile_shapes(group, head_dim, dtype, device)
            hopper_rows = hopper_prefill_rows(head_dim, dtype, device)
            query_counts.append(max(prefill.query_rows, hopper_rows) // group)
            members.append(prefill.query_rows // group)
            rows.append(decode.query_rows // group)
            keys.append(prefill.keys)
        # The general kernel shares a prefill tile that is too large for it among several programs.
        self.queries_per_tile = max(query_counts)
        self._members_per_tile, self._rows_per_tile = min(members), min(rows)
        self._keys_per_tile = max(keys)
        self._num_kv_heads = num_kv_heads = min(count for count, _ in kv_shapes)
        self._num_sms = num_sms = count_sms(device)
        can_split = all(hopper_prefill_rows(size, dtype, device) for _, size in kv_shapes)
        self.max_prefill_splits = _MOST_SPLIT_WAVES * num_sms // num_kv_heads if can_split else 0
        # A step has at most this many decode tiles beyond one for each row.
        self.max_splits = min(max(num_sms * _DECODE_PROGRAMS_PER_SM // num_kv_heads, 4), MAX_SPLITS)
        # Cascade spans are cut until this many tiles of equal work fill the GPU once.
        self._shared_wave = max(num_sms * SHARED_PROGRAMS_PER_SM // num_kv_heads, 2)

    def max_shared_partials(self, num_members: int) -> int:
        """Returns the most partial results that cascade spans with this many rows in all can make.

        The same number bounds their tiles and their members.
        """
        return num_members + self._shared_wave * self._members_per_tile

    def plan(
        self,
        query_lens: Ints,
        context_lens: Ints,
        spans: Sequence[CascadeSpan] = (),
        trees: Ints | None = None,
    ) -> HostTiles:
        """`trees` is for a batch with branches: equal for a tree's rows, which lie together."""
        first_keys, num_partials = np.zeros((2, len(query_lens)), np.int32)
        span_cuts = self._cut_spans(spans)
        for span, cuts in zip(spans, span_cuts, strict=True):
            first_keys[span.rows] = span.end
            num_partials[span.rows] += len(cuts)
        lengths, sizes = context_lens - first_keys, np.ones_like(query_lens)
        if trees is not None:
            sizes, lengths = self._pack(trees, query_lens, lengths)
        # The longest work goes first, so that the short fills the gaps at the end.
        rows = np.argsort(-lengths, kind="stable")
        is_decode = query_lens[rows] == 1
        prefill = tiles_by_query(rows[~is_decode], query_lens, context_lens, self.queries_per_tile)
        if 0 < len(prefill) < self.max_prefill_splits:
            prefill = self._split_prefills(prefill, context_lens - query_lens)

        rows = rows[is_decode]
        lengths, sizes = lengths[rows], sizes[rows]
        work = int(lengths[sizes > 0].sum())
        counts = -(-lengths // max(-(-work // self.max_splits), _MIN_SPLIT_TOKENS))
        # A row's partials lie together: those of its own keys, and then those of its spans.
        totals = counts + num_partials[rows]
        is_merged = totals > 1
        firsts = np.where(is_merged, (totals * is_merged).cumsum() - totals, PADDING)
        by_row = _entries(rows, first_keys[rows], counts, counts, firsts, sizes, totals)
        numbers, splits = enumerate_tiles(np.arange(len(rows)), counts * (sizes > 0))
        decode = by_row[numbers]
        decode[:, 2] = splits
        merges = _entries(rows, firsts, counts, totals)[is_merged]
        next_partials = np.zeros(len(query_lens), np.int32)
        next_partials[rows] = firsts + counts
        return HostTiles(prefill, decode, merges, *self._by_span(spans, span_cuts, next_partials))

    def _split_prefills(self, tiles: Ints, num_cached: Ints) -> Ints:
        """Splits a few long prefill tiles by context, if that loads the SMs more evenly."""
        lengths = num_cached[tiles[:, 0]] + tiles[:, 1] + self.queries_per_tile
        longest = int(lengths[0])
        most = min(longest // _MIN_PREFILL_SPLIT_TOKENS, self.max_prefill_splits)
        # The candidates are the small counts, and the count that gives each SM one split.
        one_wave = self._num_sms * longest // (self._num_kv_heads * int(lengths.sum()))
        best, least_time = None, np.inf
        for parts in sorted({min(it, most) for it in (*range(1, 7), one_wave)} - {0}):
            counts = -(-lengths * parts // longest)
            if most < 2 or counts.sum() > self.max_prefill_splits:
                break
            time = self._busiest_sm((lengths // counts).repeat(counts) + _SPLIT_COST_TOKENS)
            if time < least_time:
                best, least_time = counts, time
        if best is None:
            return tiles
        numbers, splits = enumerate_tiles(np.arange(len(tiles)), best)
        firsts = best.cumsum() - best
        entries = _entries(*tiles[numbers, :2].T, splits, best[numbers], firsts[numbers])
        # Splits of like length that read the same keys run together, so that they share the L2.
        sizes = (lengths // best)[numbers] // _MIN_PREFILL_SPLIT_TOKENS
        return entries[np.lexsort((splits, -sizes))]

    def _busiest_sm(self, costs: _Index) -> int:
        """Returns the most work that an SM gets, when tiles are dealt back and forth."""
        items = np.sort(costs)[::-1].repeat(self._num_kv_heads)
        places = np.arange(len(items)) % (2 * self._num_sms)
        return int(np.bincount(np.minimum(places, 2 * self._num_sms - 1 - places), items).max())

    def _pack(self, trees: Ints, query_lens: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """Packs the rows of each draft tree into shared tiles.

        For each row it returns how many rows its tiles take, which may be 0, and the longest length
        in its pack. Equal lengths keep a pack's rows together in a stable sort.
        """
        numbers, is_alone = np.arange(len(trees)), query_lens > 1
        is_first = is_alone | np.roll(is_alone, 1) | (np.diff(trees, prepend=-1) != 0)
        places = numbers - np.maximum.accumulate(numbers * is_first)
        firsts = np.flatnonzero(places % self._rows_per_tile == 0)
        sizes = np.zeros_like(lengths)
        sizes[firsts] = np.diff(firsts, append=len(trees))
        return sizes, np.maximum.reduceat(lengths, firsts).repeat(sizes[firsts])

    def _cut_spans(self, spans: Sequence[CascadeSpan]) -> list[range]:
        """Returns the first position of each split of each span."""
        size, keys = self._members_per_tile, self._keys_per_tile
        work = sum(-(-len(rows) // size) * (end - start) for start, end, rows in spans)
        split_tokens = -(-work // (self._shared_wave * keys)) * keys
        return [range(start, end, split_tokens) for start, end, _ in spans]

    def _by_span(
        self, spans: Sequence[CascadeSpan], span_cuts: list[range], next_partials: Ints
    ) -> tuple[Ints, Ints]:
        tiles: list[tuple[int, ...]] = []
        members = [np.empty((0, 2), np.int32)]
        size, last = self._members_per_tile, 0
        for (_, end, rows), cuts in zip(spans, span_cuts, strict=True):
            members.append(np.stack((rows, next_partials[rows]), axis=1))
            next_partials[rows] += len(cuts)
            first, last = last, last + len(rows)
            tiles += (
                (member, min(size, last - member), start, min(start + cuts.step, end), split)
                for split, start in enumerate(cuts)
                for member in range(first, last, size)
            )
        tiles.sort(key=lambda tile: tile[2] - tile[3])
        return _entries(*np.array(tiles, np.int32).reshape(-1, 5).T), np.concatenate(members)


def tiles_by_query(rows: _Index, query_lens: Ints, context_lens: Ints, tile_queries: int) -> Ints:
    """Returns the rows' prefill tiles, starting with those that have the most keys."""
    tile_rows, indices = enumerate_tiles(rows, -(-query_lens[rows] // tile_queries))
    first_queries = indices * tile_queries
    order = np.argsort((query_lens - context_lens)[tile_rows] - first_queries, kind="stable")
    return _entries(tile_rows[order], first_queries[order])


def enumerate_tiles(rows: _Index, counts: Ints) -> tuple[_Index, _Index]:
    """Returns each tile's row, and its index within that row."""
    firsts = counts.cumsum() - counts
    return rows.repeat(counts), np.arange(counts.sum()) - firsts.repeat(counts)


def _entries(*columns: _Index | Ints) -> Ints:
    entries = np.zeros((len(columns[0]), TILE_WORDS), np.int32)
    for index, column in enumerate(columns):
        entries[:, index] = column
    return entries
