"""Groups a step's tokens by adapter and cuts the groups into tiles, on the host."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.runtime.tensors import PADDING, LoraBatch, LoraLayer

Ints = NDArray[np.int32]

# A launch has programs for this many partly filled tiles. With more, a program takes several.
_SPARE_TILES, _SPARE_ROUTED_TILES = 32, 256
# Layers with up to this many modules share one compiled kernel.
_USUAL_PARTS = 4


class AddLora(Protocol):
    """The function that `bind_lora` returns, whose reference describes it."""

    def __call__(
        self,
        layer: LoraLayer,
        x: Tensor,
        y: Tensor,
        is_x_ready: bool = False,
        activation: Activation | None = None,
    ) -> Tensor: ...


class RoutedLoraBatch(LoraBatch):
    """A batch for a MoE layer, whose members are pairs. A tile's last word is their expert.

    A module's vectors for expert e start `e * rank` after those that the directory gives.
    """


@dataclass(frozen=True)
class LoraTileShape:
    max_tokens: int  # of the matrices that it is for
    tokens: int
    # These five are the portable shrink's. A small step has too few tiles to fill the GPU, so the
    # shrink is also split along its inputs.
    ranks: int
    inputs: int
    num_splits: int
    shrink_warps: int
    shrink_stages: int
    # These are the portable expand's. It pads a module's rank to the least size that holds it.
    outputs: int
    rank_sizes: tuple[int, ...]
    expand_stages: int
    expand_registers: int | None = None  # A limit lets more programs share an SM.


# These were tuned on Hopper, fit in 80 KiB of shared memory, and are in order of token count.
LORA_TILE_SHAPES = (
    LoraTileShape(64, 8, 16, 256, 8, 4, 3, 128, (16, 32, 64), 3),
    LoraTileShape(2048, 16, 16, 128, 4, 1, 4, 128, (16, 32, 64), 3, expand_registers=128),
    LoraTileShape(1 << 31, 64, 32, 128, 1, 4, 3, 64, (32, 64), 4),
)


def lora_tile_shape(num_tokens: int) -> LoraTileShape:
    return next(shape for shape in LORA_TILE_SHAPES if num_tokens <= shape.max_tokens)


def count_tile_programs(batch: LoraBatch, num_rows: int) -> int:
    num_spare = _SPARE_ROUTED_TILES if isinstance(batch, RoutedLoraBatch) else _SPARE_TILES
    return min(num_rows, num_rows // lora_tile_shape(num_rows).tokens + num_spare)


def padded_widths(layer: LoraLayer) -> tuple[int, ...]:
    return (*layer.widths, *[0] * (_USUAL_PARTS - len(layer.widths)))


def plan_lora_tiles(adapter_slots: Ints, num_padded: int) -> tuple[Ints, Ints]:
    """Returns the tiles and members for `num_padded` rows. A negative slot means no adapter.

    Rows with no adapter have tiles too, since the kernels may apply an activation to every row.
    """
    size = lora_tile_shape(num_padded).tokens
    slots = np.full(num_padded, PADDING, np.int32)
    slots[: len(adapter_slots)] = adapter_slots
    members = np.argsort(slots, kind="stable")
    slots = slots[members]
    ranks_in_group = np.arange(len(slots)) - slots.searchsorted(slots)
    firsts = np.flatnonzero(ranks_in_group % size == 0)
    tiles = np.zeros((len(firsts), 4), np.int32)
    tiles[:, 0], tiles[:, 1] = slots[firsts], firsts
    tiles[:, 2] = np.diff(firsts, append=len(slots))
    return tiles, members.astype(np.int32)
