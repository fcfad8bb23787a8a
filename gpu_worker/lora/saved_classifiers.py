"""Keeps the classification heads that adapters bring, in the last of each adapter's pages."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_worker.layers.pooling import HeadWeights, LayerWeights
from gpu_worker.lora.packing import read_tensor
from octavo_api.adapter_format import StoredModule


class PackedClassifier(NamedTuple):
    """A head's tensors lie end to end, in the order of its modules and then of their parts."""

    modules: Mapping[str, StoredModule]
    pages: range  # among the adapter's own


def pack_classifier(
    data: memoryview, packed: PackedClassifier, get_page: Callable[[int], Tensor]
) -> None:
    stored = (it for module in packed.modules.values() for it in module.tensors.values())
    values = torch.cat([read_tensor(data, it).flatten().float() for it in stored])
    pages = [get_page(index) for index in packed.pages]
    for page, own in zip(pages, values.split(len(pages[0])), strict=True):
        page[: len(own)] = own


class SavedClassifiers:
    def __init__(self, pages: Tensor) -> None:
        self._pages = pages
        self._by_slot: dict[int, tuple[Mapping[str, StoredModule], list[int]]] = {}

    def fill_slot(self, slot: int, page_table: Sequence[int], packed: PackedClassifier) -> None:
        self._by_slot[slot] = packed.modules, [page_table[index] for index in packed.pages]

    def weights(self, slot: int) -> HeadWeights:
        """Returns the head of the adapter in a slot, in float32. It is empty if there is none."""
        modules, pages = self._by_slot.get(slot, ({}, []))
        if not modules:
            return {}
        values = torch.cat([self._pages[page] for page in pages])
        weights, start = {}, 0
        for name, module in modules.items():
            parts = {}
            for part, stored in module.tensors.items():
                end = start + math.prod(stored.shape)
                parts[part], start = values[start:end].view(stored.shape).float(), end
            weights[name] = LayerWeights(**parts, scale=module.scale)
        return weights
