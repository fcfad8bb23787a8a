"""The seam between the runner and an attention kernel, which plans its own metadata."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import HostRows, Ints
from gpu_worker.batch.step_buffer import Section, StepBuffer
from octavo_api.wire.limits import MAX_CASCADE_SPANS_PER_ROW
from octavo_kernels.attention import bind_attention
from octavo_kernels.attention.tiles import KvShape, TilePlanner
from octavo_kernels.mla import tiles as mla_tiles
from octavo_kernels.runtime.tensors import (
    PADDING,
    TILE_WORDS,
    Attend,
    AttentionBatch,
    AttentionTiles,
    ExpandedRows,
    SharedTiles,
)

# The sizes of a step's attention metadata, which only the backend interprets. Metadata can be
# padded to any capacity that is at least as large in every position.
Capacity = tuple[int, ...]


class AttentionPlan(NamedTuple):
    """Holds one step's attention metadata on the host, by section of the step buffer."""

    capacity: Capacity
    sections: Mapping[str, Ints]


class AttentionBackend(ABC):
    """Plans attention for prefill and decode on the host, and binds the plan to its kernels.

    A CUDA graph is captured for a capacity, and then replays any plan that fits it. Planning sees
    only upper bounds on the context lengths, and must never read from the device.
    """

    @abstractmethod
    def capacity(
        self, num_tokens: int, num_rows: int, num_prefills: int, has_cascade: bool
    ) -> Capacity:
        """Return a capacity for any such step, if at most `num_prefills` rows are prefills."""

    @abstractmethod
    def decode_capacity(self, num_rows: int) -> Capacity:
        """Return the least capacity for plain decodes, with no trees and no cascade attention."""

    @abstractmethod
    def with_packs(self, plain: Capacity, num_rows: int) -> Capacity:
        """Return a capacity for the same steps, when their drafts are packed."""

    @abstractmethod
    def warm_up_capacity(self, planned: Capacity) -> Capacity:
        """Enlarge a plan's capacity until it launches, and so compiles, every usual kernel."""

    @abstractmethod
    def sections(self, largest: Capacity) -> list[Section]:
        """List the room that the metadata needs in the step buffer."""

    @abstractmethod
    def plan(self, rows: HostRows, has_packs: bool) -> AttentionPlan:
        """Plan a step. With `has_packs`, a sequence's rows read its KV together, as trees must."""

    @abstractmethod
    def metadata(self, buffer: StepBuffer, capacity: Capacity) -> AttentionTiles:
        """Return views of the metadata that is in the buffer, padded to the capacity."""

    @abstractmethod
    def bind(self, batch: AttentionBatch) -> Attend:
        """Return the attention function that all the layers of one cache group call."""


class _TileCounts(NamedTuple):
    prefill: int
    decode: int
    merges: int
    shared: int  # partial results of cascade attention
    prefill_splits: int = 0  # A step with none launches nothing to merge them.
    packs: int = 0  # This is 1 if the decode tiles take packs, which needs a wider kernel.


class TiledAttention(AttentionBackend):
    """Drives Octavo's paged attention and MLA kernels, which work through lists of tiles."""

    def __init__(
        self,
        num_heads: int,
        kv_shapes: Collection[KvShape],
        dtype: torch.dtype,
        device: torch.device,
        is_quantized: bool = False,
    ) -> None:
        self._planner = TilePlanner(num_heads, kv_shapes, dtype, device, is_quantized)

    def capacity(
        self, num_tokens: int, num_rows: int, num_prefills: int, has_cascade: bool
    ) -> Capacity:
        planner = self._planner
        # Each prefill may leave one tile partly filled.
        whole = num_tokens // planner.queries_per_tile + num_prefills
        prefill = max(whole, planner.max_prefill_splits) if num_prefills else 0
        # Besides the scheduler's spans, a row may share one with the rest of its tree of drafts.
        num_members = (MAX_CASCADE_SPANS_PER_ROW + 1) * num_rows
        shared = planner.max_shared_partials(num_members) if has_cascade else 0
        splits = planner.max_prefill_splits if num_prefills else 0
        return _TileCounts(prefill, planner.max_decode_tiles(num_rows), num_rows, shared, splits)

    def decode_capacity(self, num_rows: int) -> Capacity:
        num_merges = min(num_rows, self._planner.decode_wave)
        return _TileCounts(0, self._planner.max_decode_tiles(num_rows), num_merges, 0)

    def with_packs(self, plain: Capacity, num_rows: int) -> Capacity:
        num_tiles = self._planner.max_decode_tiles(num_rows, has_packs=True)
        return _TileCounts(*plain)._replace(decode=num_tiles, merges=num_rows, packs=1)

    def warm_up_capacity(self, planned: Capacity) -> Capacity:
        splits = min(self._planner.max_prefill_splits, 1)
        least = _TileCounts(prefill=1, decode=1, merges=1, shared=0, prefill_splits=splits)
        return tuple(map(max, planned, least))

    def sections(self, largest: Capacity) -> list[Section]:
        counts = _TileCounts(*largest)
        return [
            Section("prefill", TILE_WORDS * counts.prefill),
            Section("decode", TILE_WORDS * counts.decode),
            Section("merges", TILE_WORDS * counts.merges),
            Section("num_shared", 1, idle_value=0),
            Section("members", 2 * counts.shared, is_rare=True),
            Section("shared", TILE_WORDS * counts.shared, is_rare=True),
        ]

    def plan(self, rows: HostRows, has_packs: bool) -> AttentionPlan:
        slots = rows.slots if has_packs else None
        tiles = self._planner.plan(rows.query_lens, rows.context_lens, rows.cascade_spans, slots)
        num_partials = int(tiles.shared[:, 1].sum()) if rows.cascade_spans else 0
        num_splits = len(tiles.prefill) if tiles.prefill[:, 2].any() else 0
        lengths = len(tiles.prefill), len(tiles.decode), len(tiles.merges)
        return AttentionPlan(
            _TileCounts(*lengths, num_partials, num_splits, int(has_packs)),
            {
                "prefill": tiles.prefill,
                "decode": tiles.decode,
                "merges": tiles.merges,
                "num_shared": np.array(len(tiles.shared), np.int32),
                "members": tiles.members,
                "shared": tiles.shared,
            },
        )

    def metadata(self, buffer: StepBuffer, capacity: Capacity) -> AttentionTiles:
        def entries(name: str, count: int, width: int = TILE_WORDS) -> Tensor:
            return buffer.view(name, count * width).view(count, width)

        counts, shared = _TileCounts(*capacity), None
        if counts.shared:
            shared = SharedTiles(
                buffer.view("num_shared", 1),
                entries("shared", counts.shared),
                entries("members", counts.shared, 2),
                counts.shared,
            )
        return AttentionTiles(
            entries("prefill", counts.prefill),
            entries("decode", counts.decode),
            entries("merges", counts.merges),
            shared,
            self._planner.queries_per_tile,
            counts.prefill_splits,
            rows_per_pack=self._planner.rows_per_pack * counts.packs,
        )

    def bind(self, batch: AttentionBatch) -> Attend:
        return bind_attention(batch)


class ExpandingAttention(TiledAttention):
    """Plans MLA in both of its forms: expanded for long prefills, and absorbed for the rest.

    Its capacity is that of the absorbed form, followed by the number of expanded tiles.
    """

    def __init__(
        self,
        num_heads: int,
        row_size: int,
        limits: Limits,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__(num_heads, [(1, row_size)], dtype, device)
        self._max_rows = limits.max_step_picks
        # The longest context has room beside a whole step of new prompts.
        max_tokens = limits.max_model_len + 2 * limits.max_batch_tokens
        self._scratch = mla_tiles.allocate_scratch(num_heads, max_tokens, dtype, device)
        self._run_ids = torch.arange(len(self._scratch), dtype=torch.int32, device=device)

    def capacity(
        self, num_tokens: int, num_rows: int, num_prefills: int, has_cascade: bool
    ) -> Capacity:
        num_tiles = min(
            num_tokens // mla_tiles.RUN_TOKENS + num_prefills, num_tokens // mla_tiles.MIN_QUERIES
        )
        absorbed = super().capacity(num_tokens, num_rows, num_prefills, has_cascade)
        return (*absorbed, num_tiles if num_prefills else 0)

    def decode_capacity(self, num_rows: int) -> Capacity:
        return (*super().decode_capacity(num_rows), 0)

    def with_packs(self, plain: Capacity, num_rows: int) -> Capacity:
        return (*super().with_packs(plain[:-1], num_rows), plain[-1])

    def warm_up_capacity(self, planned: Capacity) -> Capacity:
        return (*super().warm_up_capacity(planned[:-1]), planned[-1])

    def sections(self, largest: Capacity) -> list[Section]:
        return [
            *super().sections(largest[:-1]),
            Section("num_runs", 1, idle_value=0),
            Section("first_runs", self._max_rows),
            Section("expanded", TILE_WORDS * largest[-1]),
            Section("runs", 2 * len(self._scratch), is_rare=True),
        ]

    def plan(self, rows: HostRows, has_packs: bool) -> AttentionPlan:
        own = mla_tiles.plan_expansion(rows.query_lens, rows.context_lens, len(self._scratch))
        # A row with no queries gets no tiles of the absorbed form.
        query_lens = np.where(own.first_runs == PADDING, rows.query_lens, 0)
        capacity, sections = super().plan(replace(rows, query_lens=query_lens), has_packs)
        return AttentionPlan(
            (*capacity, len(own.tiles)),
            {
                **sections,
                "num_runs": np.array(len(own.runs), np.int32),
                "first_runs": own.first_runs,
                "expanded": own.tiles,
                "runs": own.runs,
            },
        )

    def metadata(self, buffer: StepBuffer, capacity: Capacity) -> AttentionTiles:
        absorbed = super().metadata(buffer, capacity[:-1])
        if not capacity[-1]:
            return absorbed
        expanded = ExpandedRows(
            buffer.view("first_runs", self._max_rows),
            buffer.view("num_runs", 1),
            buffer.view("runs", 2 * len(self._scratch)).view(-1, 2),
            buffer.view("expanded", TILE_WORDS * capacity[-1]).view(-1, TILE_WORDS),
            self._run_ids,
            self._scratch,
        )
        return replace(absorbed, expanded=expanded)
