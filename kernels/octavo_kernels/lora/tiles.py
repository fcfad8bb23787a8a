"""Groups a step's tokens by adapter and cuts the groups into tiles, on the host."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from octavo_kernels.runtime.tensors import LoraBatch

Ints = NDArray[np.int32]


class RoutedLoraBatch(LoraBatch):
    """A batch for a MoE layer, whose members are pairs. A tile's last word is their expert.

    A module's vectors for expert e start `e * rank` after those that the directory gives.
    """


@dataclass(frozen=True)
class LoraTileShape:
    max_tokens: int  # of the matrices that it is for
    tokens: int
    ranks: int
    inputs: int
    outputs: int
    # A small step has too few tiles to fill the GPU, so the shrink is also cut along its inputs.
    num_splits: int
    shrink_warps: int
    expand_warps: int
    run_outputs: int = 128
    rank_sizes: tuple[int, ...] = ()
    shrink_stages: int = 3
    expand_stages: int = 3
    prefetches_a: bool = False
    prefetches_b: bool = False


# These were tuned on Hopper, fit in 72 KiB of shared memory, and are in order of token count.
LORA_TILE_SHAPES = (
    LoraTileShape(64, 16, 16, 256, 128, num_splits=8, shrink_warps=4, expand_warps=2),
    LoraTileShape(2048, 16, 16, 256, 128, num_splits=2, shrink_warps=2, expand_warps=2),
    LoraTileShape(1 << 31, 64, 32, 128, 128, num_splits=1, shrink_warps=4, expand_warps=4),
)


def lora_tile_shape(num_tokens: int) -> LoraTileShape:
    return next(shape for shape in LORA_TILE_SHAPES if num_tokens <= shape.max_tokens)


def plan_lora_tiles(adapter_slots: Ints, num_padded: int) -> tuple[Ints, Ints]:
    """Returns the tiles and members for `num_padded` rows. A negative slot means no adapter."""
    size = lora_tile_shape(num_padded).tokens
    members = np.argsort(adapter_slots, kind="stable")[np.count_nonzero(adapter_slots < 0) :]
    slots = adapter_slots[members]
    ranks_in_group = np.arange(len(slots)) - slots.searchsorted(slots)
    firsts = np.flatnonzero(ranks_in_group % size == 0)
    tiles = np.zeros((len(firsts), 4), np.int32)
    tiles[:, 0], tiles[:, 1] = slots[firsts], firsts
    tiles[:, 2] = np.diff(firsts, append=len(slots))
    return tiles, members.astype(np.int32)
