"""Cuts a step's attention into tiles of work, on the host.

A row with several queries is cut by query, and on Hopper by context too if that leaves few tiles.
A row with one is cut by context, so that a few long rows still fill the GPU, and keys that
several such rows share are read once for all. A sequence's drafts are rows with one query each, and
neighbouring ones form a *pack*, whose tiles read the sequence's keys once for all of its rows.
Each piece of a row gives a *partial* result. The cuts need only upper bounds on the lengths.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from octavo_kernels.runtime.hardware import count_sms, is_hopper, tile_width
from octavo_kernels.runtime.tensors import PADDING, TILE_WORDS, AttentionTiles

Ints = NDArray[np.int32]
_Index = NDArray[np.intp]
KvShape = tuple[int, int]  # a layer's number of KV heads, and their size

_MIN_SPLIT_TOKENS = 64
# Shorter splits are limited to one for each SM, since merging more would cost more than it saves.
_LONG_SPLIT_TOKENS = 1024
# With two programs on an SM, one computes its softmax while the other uses the tensor cores.
SHARED_PROGRAMS_PER_SM = 2
# The (query, head) rows that one warpgroup of the Hopper prefill kernel computes.
CONSUMER_ROWS = 64
# Splitting stops once each SM has this many tiles, which bounds the memory of the partials.
_MOST_PREFILL_WAVES = 6
_MOST_CASCADE_WAVES = 3
# These count tiles of keys. Starting a split, and writing and merging its result, have this cost.
_SPLIT_COST = 3
_MIN_SPLIT = 4
# Decodes that get this many splits each in one wave fill the GPU well enough without a second.
_ENOUGH_SPLITS = 8
# A pack has room for at least this many rows, unless too many heads share a KV head.
_PACK_ROWS = 8


@dataclass(frozen=True)
class TileShape:
    query_rows: int  # queries times the heads that share a KV head
    keys: int
    num_warps: int
    num_stages: int
    programs_per_sm: int = 8  # how many decode programs an SM is to run at once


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
    if is_hopper(device) and dtype != torch.float32 and head_dim <= 512:
        rows = max(64, least_rows)
        if head_dim > 256:
            return TileShape(rows, 32, 8, 2), TileShape(least_rows, 32, 4, 2, 2)
        if head_dim > 128:
            return TileShape(rows, 32, 4, 2), TileShape(least_rows, 64, 4, 2, 3)
        # A decode must keep the same number of bytes in flight, however small its heads are.
        decode = TileShape(least_rows, 32, *((2, 2) if head_bytes > 128 else (1, 3)))
        return TileShape(rows, 64, 4, 3), decode
    if dtype == torch.float32 or head_bytes > 256:
        return TileShape(max(32, least_rows), 16, 4, 2), TileShape(least_rows, 16, 4, 2)
    return TileShape(max(64, least_rows), 32, 4, 2), TileShape(least_rows, 32, 4, 2)


@cache
def pack_shape(
    heads_per_kv_head: int,
    head_dim: int,
    dtype: torch.dtype,
    device: torch.device,
    has_codes: bool = False,
) -> TileShape:
    """Returns the shape of the decode tiles in a step that verifies drafts."""
    prefill, decode = tile_shapes(heads_per_kv_head, head_dim, dtype, device)
    is_tuned = is_hopper(device) and dtype != torch.float32
    if is_tuned and head_dim > 512:
        # This is MLA, whose own kernel takes up to 64 heads and queries in a program.
        return replace(decode, query_rows=max(64, decode.query_rows), programs_per_sm=1)
    rows = min(tile_width(_PACK_ROWS * heads_per_kv_head), prefill.query_rows)
    if rows == decode.query_rows:
        return decode
    if rows == prefill.query_rows or not is_tuned or head_dim > 256:
        return replace(prefill, query_rows=rows, programs_per_sm=2)
    # Registers limit the programs on an SM, and planning for more of them leaves a slow last wave.
    if head_dim > 128:
        return TileShape(rows, 64, 4, 2, 2)
    if has_codes:
        # Every warp would convert the same codes, so one warp is fastest.
        return TileShape(rows, 32, 1, 3, 8)
    # A whole warpgroup's matmul is faster than smaller ones, even with most of its rows idle.
    return replace(prefill, programs_per_sm=3 if head_dim <= 64 else 2)


def max_decode_partials(tiles: AttentionTiles, num_rows: int, device: torch.device) -> int:
    """Returns the most partial results that a step's decode tiles can write."""
    pack_rows = max(tiles.rows_per_pack, 1)
    # Splitting adds at most two waves of tiles, and a wave has at most two for each SM.
    return min(len(tiles.decode) * pack_rows, num_rows + 4 * _short_wave(device) * pack_rows)


def _short_wave(device: torch.device) -> int:
    return max(count_sms(device), 4)


def hopper_prefill_rows(head_dim: int, dtype: torch.dtype, device: torch.device) -> int:
    """Returns the (query, head) rows in a Hopper prefill tile, or 0 where there is none."""
    if not is_hopper(device) or dtype == torch.float32:
        return 0
    # Small heads spend more of their time in the softmax, and leave registers for a third consumer.
    return CONSUMER_ROWS * {64: 3, 128: 2, 256: 2}.get(head_dim, 0)


def hopper_keys(head_dim: int) -> int:
    """Returns the keys that the Hopper prefill kernel takes at a time."""
    return 64 if head_dim > 128 else 128


def decode_shape_for_codes(plain: TileShape, num_rows: int) -> TileShape:
    """Adapts a decode tile shape to a quantised cache.

    Only Hopper's shape for heads of up to 128 is tuned. A few rows are faster with two warps.
    """
    if plain.num_warps > 2:
        return plain
    return TileShape(plain.query_rows, *((64, 2, 2) if num_rows == 1 else (32, 1, 3)))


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
        has_codes: bool = False,
    ) -> None:
        """One plan serves all of a model's layers, which have these shapes and may be quantised."""
        query_counts, programs, keys, hopper_rows, pack_rows, pack_programs = [], [], [], [], [], []
        for num_kv_heads, head_dim in kv_shapes:
            group = num_heads // num_kv_heads
            prefill, decode = tile_shapes(group, head_dim, dtype, device)
            hopper_rows.append(hopper_prefill_rows(head_dim, dtype, device))
            query_counts.append(max(prefill.query_rows, hopper_rows[-1]) // group)
            packed = pack_shape(group, head_dim, dtype, device, has_codes)
            pack_rows.append(packed.query_rows // group)
            pack_programs.append(packed.programs_per_sm)
            programs.append(decode.programs_per_sm)
            keys.append(hopper_keys(head_dim) if hopper_rows[-1] else prefill.keys)
        # The general kernel shares a tile that is too large for it among several programs.
        self.queries_per_tile = max(query_counts)
        self.rows_per_pack, self._keys_per_tile = min(pack_rows), max(keys)
        self._cost = _SPLIT_COST * self._keys_per_tile
        self._num_kv_heads = num_kv_heads = min(count for count, _ in kv_shapes)
        num_sms = count_sms(device)
        # This many programs take prefill tiles or cascade tiles at once.
        self._num_programs = num_sms * (1 if all(hopper_rows) else SHARED_PROGRAMS_PER_SM)
        wave = max(self._num_programs // num_kv_heads, 1)
        self.max_prefill_splits = _MOST_PREFILL_WAVES * wave if all(hopper_rows) else 0
        self._max_cascade_splits = _MOST_CASCADE_WAVES * wave
        self._short_wave = _short_wave(device)
        # This many decode tiles run at once, in a plain step and in one with packs.
        self.decode_wave, self._pack_wave = (
            min(max(num_sms * min(counts) // num_kv_heads, 4), 2 * self._short_wave)
            for counts in (programs, pack_programs)
        )

    def max_decode_tiles(self, num_rows: int, has_packs: bool = False) -> int:
        wave = self._pack_wave if has_packs else self.decode_wave
        return num_rows + wave * (1 + (num_rows * _ENOUGH_SPLITS > wave))

    def max_shared_partials(self, num_members: int) -> int:
        """Returns the most partial results that cascade spans with this many rows in all can make.

        The same number bounds their tiles and their members.
        """
        return num_members + self._max_cascade_splits * self.queries_per_tile

    def plan(
        self,
        query_lens: Ints,
        context_lens: Ints,
        spans: Sequence[CascadeSpan] = (),
        sequences: Ints | None = None,
    ) -> HostTiles:
        """With `sequences`, neighbouring rows that have the same value in it form packs."""
        first_keys, num_partials = np.zeros((2, len(query_lens)), np.int32)
        span_cuts = self._cut_spans(spans)
        for span, cuts in zip(spans, span_cuts, strict=True):
            first_keys[span.rows] = span.end
            num_partials[span.rows] += len(cuts)
        lengths, sizes = context_lens - first_keys, np.ones_like(query_lens)
        wave = self.decode_wave
        if sequences is not None:
            sizes, lengths = self._pack(sequences, query_lens, lengths)
            wave = self._pack_wave
        # The longest work goes first, so that the short fills the gaps at the end.
        rows = np.argsort(-lengths, kind="stable")
        is_decode = query_lens[rows] == 1
        prefill = tiles_by_query(rows[~is_decode], query_lens, context_lens, self.queries_per_tile)
        if 0 < len(prefill) < self.max_prefill_splits:
            prefill = self._split_prefills(prefill, context_lens - query_lens)

        rows = rows[is_decode]
        lengths, sizes = lengths[rows], sizes[rows]
        counts = self._split_decodes(lengths, sizes > 0, wave)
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

    def _split_decodes(self, lengths: Ints, has_tiles: NDArray[np.bool_], wave: int) -> Ints:
        """Returns each decode's number of splits.

        A program's speed is set by the memory's latency. So a few tiles too many, which run after
        all the rest, can take as long as those did.
        """
        own = lengths[has_tiles]
        work, most_waves = int(own.sum()), 1 + (len(own) * _ENOUGH_SPLITS > wave)
        if work < wave * _LONG_SPLIT_TOKENS:
            wave = min(wave, self._short_wave)
        counts = -(-lengths // max(-(-work // wave), _MIN_SPLIT_TOKENS))
        if not len(own) < wave < counts[has_tiles].sum():
            return counts
        choices = [counts]
        for num_waves in range(1, most_waves + 1):
            size = max(-(-work // (num_waves * wave)), _MIN_SPLIT_TOKENS)
            choices.append(np.maximum(lengths // size, 1))
        return min(choices, key=lambda it: _longest_share(own, it[has_tiles], self._cost, wave))

    def _split_counts(self, lengths: Ints, max_tiles: int) -> Ints:
        """Returns how many splits each tile should have, for the most even load on the programs."""
        longest, heads = int(lengths.max()), self._num_kv_heads
        most = max(longest // (_MIN_SPLIT * self._keys_per_tile), 1)
        # The candidates are the small counts, and the count that gives each program one split.
        one_wave = max(self._num_programs * longest // (heads * int(lengths.sum())), 1)
        candidates = sorted({min(parts, most) for parts in (*range(2, 7), one_wave)})
        choices = [-(-lengths * parts // longest) for parts in candidates]
        return min(
            [np.ones_like(lengths), *(it for it in choices if it.sum() <= max_tiles)],
            key=lambda it: _longest_share(lengths, it, self._cost, self._num_programs, heads),
        )

    def _split_prefills(self, tiles: Ints, num_cached: Ints) -> Ints:
        lengths = num_cached[tiles[:, 0]] + tiles[:, 1] + self.queries_per_tile
        least = _MIN_SPLIT * self._keys_per_tile
        if lengths[0] < 2 * least:
            return tiles
        counts = self._split_counts(lengths, self.max_prefill_splits)
        numbers, splits = enumerate_tiles(np.arange(len(tiles)), counts)
        firsts = counts.cumsum() - counts
        entries = _entries(*tiles[numbers, :2].T, splits, counts[numbers], firsts[numbers])
        # Splits of like length that read the same keys run together, so that they share the L2.
        return entries[np.lexsort((splits, -(lengths // counts // least)[numbers]))]

    def _pack(self, sequences: Ints, query_lens: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """Sorts each sequence's rows into packs.

        For each row it returns how many rows its tiles take, which may be 0, and the longest length
        in its pack. Equal lengths keep a pack's rows together in a stable sort.
        """
        numbers, is_alone = np.arange(len(sequences)), query_lens != 1
        is_first = is_alone | np.roll(is_alone, 1) | (np.diff(sequences, prepend=-1) != 0)
        places = numbers - np.maximum.accumulate(numbers * is_first)
        firsts = np.flatnonzero(places % self.rows_per_pack == 0)
        sizes = np.zeros_like(lengths)
        sizes[firsts] = np.diff(firsts, append=len(sequences))
        return sizes, np.maximum.reduceat(lengths, firsts).repeat(sizes[firsts])

    def _cut_spans(self, spans: Sequence[CascadeSpan]) -> list[range]:
        """Returns the first position of each split of each span."""
        if not spans:
            return []
        num_tiles = np.array([-(-len(rows) // self.queries_per_tile) for _, _, rows in spans])
        lengths = np.array([end - start for start, end, _ in spans], np.int32)
        by_tile = lengths.repeat(num_tiles)
        counts = self._split_counts(by_tile, len(by_tile) + self._max_cascade_splits)
        keys = self._keys_per_tile
        sizes = -(-lengths // (counts[num_tiles.cumsum() - 1] * keys)) * keys
        return [range(*span[:2], size) for span, size in zip(spans, sizes.tolist(), strict=True)]

    def _by_span(
        self, spans: Sequence[CascadeSpan], span_cuts: list[range], next_partials: Ints
    ) -> tuple[Ints, Ints]:
        tiles: list[tuple[int, ...]] = []
        members = [np.empty((0, 2), np.int32)]
        size, last = self.queries_per_tile, 0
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


def _longest_share(
    lengths: Ints, counts: Ints, cost: int, num_programs: int, copies: int = 1
) -> int:
    """Returns the most work that a program gets, if splits are dealt back and forth by length."""
    items = np.sort((lengths // np.maximum(counts, 1)).repeat(counts * copies))[::-1] + cost
    places = np.arange(len(items)) % (2 * num_programs)
    return int(np.bincount(np.minimum(places, 2 * num_programs - 1 - places), items).max())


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
