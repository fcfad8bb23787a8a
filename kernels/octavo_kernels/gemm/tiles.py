"""The tiles of quantised products, and how their sums reach the output.

Where tiles are too few to fill the device, they are also cut along the inputs.
Each cut writes float32 sums of its own. A second kernel adds them in order, so results repeat.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.runtime.overlap import await_inputs, early_launch

_BLOCK = 512


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


@triton.jit
def store_sums(
    y: tl.tensor,
    bias_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    split: int,
    outputs: tl.tensor,
    tokens: tl.tensor,
    num_outputs: int,
    num_tokens: int,
) -> None:
    """`y` is [outputs, tokens], and `split` is the number of its cut."""
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + outputs, outputs < num_outputs, 0.0)
        y += tl.where(split == 0, bias.to(tl.float32), 0.0)
    rows = (split * num_tokens + tokens).to(tl.int64)
    inside = (outputs < num_outputs) & (tokens < num_tokens)
    tl.store(sums_ptr + rows * num_outputs + outputs, y, inside)


@triton.jit(do_not_specialize=["num_tokens"])
def _add_splits_kernel(
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: int,
    num_outputs: int,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    size = num_tokens * num_outputs
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs()
    y = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        y += tl.load(sums_ptr + split * size + places, places < size, 0.0)
    tl.store(out_ptr + places, y, places < size)


def room_for_sums(out: Tensor, splits: int) -> Tensor:
    return out if splits == 1 else out.new_empty(splits, *out.shape, dtype=torch.float32)


def add_splits(sums: Tensor, out: Tensor) -> None:
    if sums is not out:
        grid = (-(-out.numel() // _BLOCK),)
        _add_splits_kernel[grid](
            sums, out, *out.shape, len(sums), _BLOCK, **early_launch(out.device)
        )
