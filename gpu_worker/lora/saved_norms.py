"""Applies the norms that adapters saved whole.

No CUDA graph has this work, so that other adapters pay nothing for it. A step that needs it
launches kernel by kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.rows import Ints
from gpu_worker.device.transfer import upload
from gpu_worker.layers.adaptable import Adaptable
from gpu_worker.layers.norm import Norm
from gpu_worker.lora.targets import Targets
from octavo_api.adapter_pages import NO_GAIN, padded

# The changes of each norm's weight and bias, as views of the adapter's pages.
_Changes = dict[Adaptable, tuple[Tensor, Tensor]]


class BoundNorms(NamedTuple):
    adapters: list[_Changes]
    choices: Tensor  # For each row, 1 more than its index in `adapters`, or 0 if it has none.

    def changes(self, norm: Adaptable) -> tuple[Tensor, Tensor] | None:
        """Return each row's change of the norm's weight and of its bias, if any row has one."""
        found = [adapter.get(norm) for adapter in self.adapters]
        if not (first := next(filter(None, found), None)):
            return None
        zeros = (torch.zeros_like(first[0]),) * 2
        pairs = [zeros, *(it or zeros for it in found)]
        table = torch.stack([vector for pair in pairs for vector in pair]).unflatten(0, (-1, 2))
        chosen = table.index_select(0, self.choices)
        return chosen[:, 0], chosen[:, 1]


class SavedNorms:
    def __init__(self, targets: Targets, pages: Tensor, num_slots: int) -> None:
        self._pages = pages
        self._norms = {i: it for i, it in enumerate(targets.modules) if isinstance(it.layer, Norm)}
        self._changes: list[_Changes] = [{} for _ in range(num_slots)]
        # The last entry is for the slot NO_ADAPTER, which is -1.
        self._has_changes = np.zeros(num_slots + 1, np.bool_)

    def fill_slot(self, slot: int, page_table: Sequence[int], directory: Ints) -> None:
        def vector(number: int, width: int) -> Tensor:
            page, index = divmod(number, self._pages.shape[1] // padded(width))
            return self._pages[page_table[page], index * padded(width) :][:width]

        self._changes[slot] = {
            it.layer: (vector(first, it.num_outputs), vector(first + 1, it.num_outputs))
            for index, it in self._norms.items()
            if (first := int(directory[index, 3])) != NO_GAIN
        }
        self._has_changes[slot] = bool(self._changes[slot])

    def are_used(self, adapter_slots: Ints) -> bool:
        return bool(self._has_changes[adapter_slots].any())

    def bind(self, adapter_slots: Ints) -> BoundNorms | None:
        """`adapter_slots` has the slot of each row of the matrices that will be normalised."""
        if not self.are_used(adapter_slots):
            return None
        has_changes = self._has_changes[adapter_slots]
        slots = np.unique(adapter_slots[has_changes])
        choices = (slots.searchsorted(adapter_slots) + 1) * has_changes
        return BoundNorms([self._changes[it] for it in slots], upload(choices, self._pages.device))
