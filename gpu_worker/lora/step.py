"""Applies LoRA adapters in a step, where every row may have a different one."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import NO_ADAPTER, HostRows
from gpu_worker.batch.shapes import StepShape
from gpu_worker.device.memory import empty_in
from gpu_worker.device.transfer import staged
from gpu_worker.layers.adaptable import Adapt, Adaptable
from gpu_worker.layers.norm import Norm
from gpu_worker.lora.saved_classifiers import SavedClassifiers
from gpu_worker.lora.targets import Targets
from octavo_api.adapter_pages import NO_GAIN
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.lora import bind_lora
from octavo_kernels.lora.tiles import LORA_TILE_SHAPES, plan_lora_tiles
from octavo_kernels.moe import route_lora
from octavo_kernels.moe.tiles import SortedRouting
from octavo_kernels.runtime.tensors import PADDING, LoraBatch, LoraLayer, LoraPool, NormChanges


class _TileBuffer:
    """Holds the LoRA kernels' tiles on the device, at addresses that graphs can rely on."""

    def __init__(
        self, pool: LoraPool, max_members: int, max_adapters: int, has_experts: bool
    ) -> None:
        max_tiles = max_members // LORA_TILE_SHAPES[0].tokens + max_adapters + 1
        self._members_start = 4 + 4 * max_tiles
        self._words = pool.directory.new_zeros(self._members_start + max_members)
        tiles = self._words[4 : self._members_start].view(max_tiles, 4)
        self.batch = LoraBatch(pool, self._words[:1], tiles, self._words[self._members_start :])
        # Only the device knows a token's experts, so it makes their tiles from each row's slot.
        self.adapter_slots = self._words.new_full((max_members if has_experts else 0,), PADDING)
        # These are the slots of the rows whose adapters replace norms. Most steps have none.
        self.norm_slots = self._words.new_full((max_members,), PADDING)
        self._has_norm_slots = False

    def write(
        self, adapter_slots: NDArray[np.int32], num_padded: int, has_norms: NDArray[np.bool_]
    ) -> None:
        """`has_norms` says of each slot whether its adapter replaces norms."""
        tiles, members = plan_lora_tiles(adapter_slots, num_padded)
        words = np.zeros(self._members_start + len(members), np.int32)
        words[0] = len(tiles)
        words[4 : 4 + tiles.size] = tiles.ravel()
        words[self._members_start :] = members
        self._words[: len(words)].copy_(staged(words, self._words.device), non_blocking=True)
        if len(self.adapter_slots):
            _write_padded(self.adapter_slots[:num_padded], adapter_slots)
        with_norms, is_stale = has_norms[adapter_slots], self._has_norm_slots
        self._has_norm_slots = bool(with_norms.any())
        if self._has_norm_slots or is_stale:
            _write_padded(self.norm_slots, np.where(with_norms, adapter_slots, PADDING))


def _write_padded(out: Tensor, values: NDArray[np.int32]) -> None:
    words = np.full(len(out), PADDING, np.int32)
    words[: len(values)] = values
    out.copy_(staged(words, out.device), non_blocking=True)


class _BoundAdapters:
    def __init__(
        self, layers: Mapping[Adaptable, LoraLayer], batch: LoraBatch, buffer: _TileBuffer
    ) -> None:
        self._layers = layers
        self._pool = batch.pool
        self._buffer = buffer
        self._add = bind_lora(batch)

    def __call__(
        self,
        layer: Adaptable,
        x: Tensor,
        y: Tensor,
        is_x_ready: bool = False,
        activation: Activation | None = None,
    ) -> Tensor:
        return self._add(self._layers[layer], x, y, is_x_ready, activation)

    def norm_changes(self, norm: Adaptable) -> NormChanges | None:
        if (layer := self._layers.get(norm)) is None:
            return None
        return NormChanges(self._pool, layer.first_module, self._buffer.norm_slots)

    def routed(self, routing: SortedRouting) -> "_BoundAdapters":
        batch = route_lora(self._pool, self._buffer.adapter_slots, routing)
        return _BoundAdapters(self._layers, batch, self._buffer)


class LoraStep:
    """Owns the device cache's tensors, and tells the kernels which token has which adapter."""

    def __init__(
        self,
        targets: Targets,
        worker: Limits,
        dtype: torch.dtype,
        device: torch.device,
        memory: Tensor | None = None,
    ) -> None:
        """`memory` has the bytes of the pages, if they are allocated already."""
        assert worker.adapters
        self.targets = targets
        self.limits = limits = worker.adapters
        max_rows = worker.max_step_picks
        slots = limits.num_device_slots
        # Triton would compile the kernels again for a stride that is not a multiple of 16.
        table_width = -(-limits.num_device_pages // 16) * 16
        self.pool = LoraPool(
            empty_in(memory, (limits.num_device_pages, limits.page_elements), dtype, device),
            torch.empty(slots, table_width, dtype=torch.int32, device=device),
            torch.zeros(slots, len(targets.modules), 4, dtype=torch.int32, device=device),
        )
        self.saved_classifiers = SavedClassifiers(self.pool.pages)
        self._is_norm = np.array([isinstance(it.layer, Norm) for it in targets.modules], np.bool_)
        # The last entry is for the slot NO_ADAPTER, which is -1.
        self._has_norms = np.zeros(slots + 1, np.bool_)
        self.has_experts = any(target.layer.num_experts for target in targets.modules)
        self._by_token, self._by_row = (
            _TileBuffer(self.pool, max_members, max_rows, self.has_experts)
            for max_members in (worker.max_batch_tokens, max_rows + worker.max_scored_tokens)
        )
        self._layers: dict[Adaptable, LoraLayer] = {}
        for index, target in enumerate(targets.modules):
            layer, max_rank = target.layer, limits.max_rank
            if target.is_vocabulary:
                # A replaced weight is a change of full rank.
                max_rank = max(max_rank, min(target.cut.num_inputs, target.cut.num_outputs))
            widths = tuple(layer.widths.values())
            self._layers.setdefault(
                layer, LoraLayer(index, layer.num_inputs, widths, max_rank, layer.bias)
            )

    def note_slot(self, slot: int, directory: NDArray[np.int32]) -> None:
        """Record what steps need to know of the adapter that has been loaded into a slot."""
        self._has_norms[slot] = (directory[self._is_norm, 3] != NO_GAIN).any()

    def write(self, shape: StepShape, rows: HostRows) -> None:
        """Upload the step's tiles. Scored tokens follow the rows, and such a step is not padded."""
        by_token = rows.adapter_slots.repeat(rows.query_lens)
        if rows.num_base_tokens is not None:
            firsts = rows.query_lens.cumsum() - rows.query_lens
            starts = (firsts + rows.num_base_tokens).repeat(rows.query_lens)
            by_token[np.arange(len(by_token)) < starts] = NO_ADAPTER
        scored = (by_token[it.first_token :][: len(it.prompt_part)] for it in rows.scored)
        by_row = np.concatenate((rows.adapter_slots, *scored))
        self._by_token.write(by_token, shape.tokens, self._has_norms)
        self._by_row.write(by_row, shape.rows + len(by_row) - len(rows.slots), self._has_norms)

    def bind(self) -> tuple[Adapt, Adapt]:
        """Return the adapters for matrices of the step's tokens, and for matrices of its rows."""
        return self._bind(self._by_token), self._bind(self._by_row)

    def _bind(self, buffer: _TileBuffer) -> Adapt:
        return _BoundAdapters(self._layers, buffer.batch, buffer)
