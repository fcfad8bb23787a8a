from itertools import groupby

import torch
from torch import Tensor

from octavo_kernels.lora.tiles import RoutedLoraBatch, lora_tile_shape
from octavo_kernels.moe.tiles import SortedRouting
from octavo_kernels.runtime.tensors import LoraPool


def route_lora(pool: LoraPool, adapter_slots: Tensor, routing: SortedRouting) -> RoutedLoraBatch:
    """Cuts the experts' tiles into runs of pairs that share an adapter, in any order.

    `adapter_slots` has each token's, which is negative if it has none.
    """
    size = lora_tile_shape(len(routing.members)).tokens
    slots = adapter_slots[routing.members // routing.experts.shape[1]].tolist()
    tiles = []
    for expert, first, count, _ in routing.tiles.tolist():
        start = first
        for (slot, _), run in groupby((slots[first + n], n // size) for n in range(count)):
            length = len(list(run))
            if slot >= 0:
                tiles.append((slot, start, length, expert))
            start += length
    words = torch.tensor(tiles, dtype=torch.int32, device=adapter_slots.device).view(-1, 4)
    return RoutedLoraBatch(pool, words.new_tensor([len(tiles)]), words, routing.members)
