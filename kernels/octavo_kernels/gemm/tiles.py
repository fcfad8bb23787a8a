"""How the quantised matmuls load their tiles, and how their sums reach the output.

Where the tiles are too few to fill the device, they are also split along the inputs (split-K).
Each split writes its own float32 sums. A second kernel adds them in order, so results repeat.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from octavo_kernels.runtime.hardware import has_tma
from octavo_kernels.runtime.overlap import await_inputs, early_launch

MAX_SPLITS = 8
_BLOCK = 512
_WIDEST_LOAD_BITS = tl.constexpr(128)


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def tile_source(matrix: Tensor, rows: int, columns: int) -> object:
    """Returns the kernel argument from which `load_tile` reads tiles of this shape.

    That is a tensor descriptor if the card has TMA, and otherwise the contiguous matrix itself.
    Triton would emulate a descriptor with loads of one element each.
    """
    if has_tma(matrix.device):
        return TensorDescriptor.from_tensor(matrix, [rows, columns])
    return matrix


@triton.jit
def load_tile(
    source: tl.tensor,
    first_row: int,
    first_column: int,
    num_rows: int,
    num_columns: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Loads from a `tile_source`, whose rows are padded to a multiple of 16 bytes.

    Columns past the padding are zero. Rows past the last one are undefined.
    """
    if source.dtype.is_ptr():
        # The rounding also tells the compiler that rows are aligned for its widest loads.
        UNIT: tl.constexpr = _WIDEST_LOAD_BITS // source.dtype.element_ty.primitive_bitwidth
        row_size = (num_columns + UNIT - 1) // UNIT * UNIT
        rows = tl.minimum(first_row + tl.arange(0, ROWS), num_rows - 1).to(tl.int64)[:, None]
        columns = (first_column + tl.arange(0, COLUMNS))[None, :]
        tile = tl.load(source + rows * row_size + columns, columns < row_size, 0.0)
    else:
        tile = source.load([first_row, first_column])
    return tile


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
    """Stores one split's sums `y`, which are [outputs, tokens]. The first split adds the bias."""
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + outputs, outputs < num_outputs, 0.0)
        y += tl.where(split == 0, bias.to(tl.float32), 0.0)
    rows = (split * num_tokens + tokens).to(tl.int64)
    inside = (outputs < num_outputs) & (tokens < num_tokens)
    tl.store(sums_ptr + rows * num_outputs + outputs, y, inside)


@triton.jit(do_not_specialize=["num_tokens", "splits"])
def _add_splits_kernel(
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: int,
    num_outputs: int,
    splits: int,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    size = num_tokens * num_outputs
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs()
    y = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        y += tl.load(
            sums_ptr + split * size + places, places < tl.where(split < splits, size, 0), 0.0
        )
    tl.store(out_ptr + places, y, places < size)


def room_for_sums(out: Tensor, splits: int) -> Tensor:
    return out if splits == 1 else out.new_empty(splits, *out.shape, dtype=torch.float32)


def add_splits(sums: Tensor, out: Tensor) -> None:
    if sums is not out:
        grid = (-(-out.numel() // _BLOCK),)
        _add_splits_kernel[grid](
            sums, out, *out.shape, len(sums), MAX_SPLITS, _BLOCK, **early_launch(out.device)
        )
