"""What the kernels with recurrent state share.

A scan is one launch with programs of two kinds. The first ones are in *lanes*, which take turns
at the rows with several tokens: each has few channels, so that one long prompt fills the GPU, and
walks its row in tiles. The others have many channels of a row with one token.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from octavo_kernels.recurrent.tensors import ROW_WORDS, RecurrentBatch
from octavo_kernels.runtime.overlap import await_inputs, early_launch

LOG2_E = tl.constexpr(math.log2(math.e))
_ROW_WORDS = tl.constexpr(ROW_WORDS)
# About this many programs run at once. In a step with only decodes, the lanes are all idle.
_LANE_PROGRAMS = 512


class ScanTiles(NamedTuple):
    tokens: int  # of a row with several
    long_channels: int
    single_channels: int


def count_lanes(num_rows: int, lane_programs: int) -> int:
    """Returns how many lanes fill the GPU, if a lane has that many programs."""
    return min(-(-_LANE_PROGRAMS // lane_programs), num_rows)


def launch_scan(
    kernel: Any, batch: RecurrentBatch, tiles: ScanTiles, width: int, *arguments: object
) -> None:
    """Launches a kernel that takes `run_scan`'s parameters from `rows_ptr` on, and then its own."""
    num_rows, lane_programs = len(batch.rows), -(-width // tiles.long_channels)
    num_lanes = count_lanes(num_rows, lane_programs)
    num_programs = num_lanes * lane_programs + num_rows * -(-width // tiles.single_channels)
    options = early_launch(batch.rows.device)
    kernel[(num_programs,)](
        batch.rows, batch.num_long_rows, num_lanes, width, *tiles, *arguments, **options
    )


@triton.jit
def run_scan(
    SCAN_ROW: tl.constexpr,
    arguments: tl.tuple,
    rows_ptr: tl.tensor,
    num_long_rows_ptr: tl.tensor,
    num_lanes: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    LONG_CHANNELS: tl.constexpr,
    SINGLE_CHANNELS: tl.constexpr,
) -> None:
    """Calls `SCAN_ROW` on each of this program's rows, with its block of channels and its tile."""
    LONG_BLOCKS: tl.constexpr = (WIDTH + LONG_CHANNELS - 1) // LONG_CHANNELS
    SINGLE_BLOCKS: tl.constexpr = (WIDTH + SINGLE_CHANNELS - 1) // SINGLE_CHANNELS
    program = tl.program_id(0)
    await_inputs()
    if program < num_lanes * LONG_BLOCKS:
        for index in range(program // LONG_BLOCKS, tl.load(num_long_rows_ptr), num_lanes):
            long = load_row(rows_ptr, index)
            SCAN_ROW(*arguments, long, program % LONG_BLOCKS, WIDTH, TOKENS, LONG_CHANNELS)
    else:
        later = program - num_lanes * LONG_BLOCKS
        row = load_row(rows_ptr, later // SINGLE_BLOCKS)
        if row[2] == 1:
            SCAN_ROW(*arguments, row, later % SINGLE_BLOCKS, WIDTH, 1, SINGLE_CHANNELS)


@triton.jit
def load_row(rows_ptr: tl.tensor, row: tl.tensor) -> tl.tuple:
    """Returns a row's slot, first token, number of tokens, and number of earlier tokens."""
    words = rows_ptr + row * _ROW_WORDS
    slot, start = tl.load(words).to(tl.int64), tl.load(words + 1).to(tl.int64)
    return slot, start, tl.load(words + 2), tl.load(words + 3)


@triton.jit
def store_rows(rows_ptr: tl.tensor, rows: tl.tensor, words: tl.tuple, mask: tl.tensor) -> None:
    for word in tl.static_range(_ROW_WORDS):
        tl.store(rows_ptr + rows * _ROW_WORDS + word, words[word], mask)


@triton.jit
def only_if(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """Returns `mask & condition` for a scalar condition, which Triton's interpreter gets wrong."""
    return tl.where(condition, mask, False)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 20, x, tl.log(1 + tl.exp(tl.minimum(x, 20))))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Takes half the instructions of `tl.sigmoid`, which guards its division and exponential."""
    root = tl.rsqrt(1 + tl.exp2(-x * LOG2_E))
    return root * root


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def _follow(
    decay: tl.tensor, drive: tl.tensor, next_decay: tl.tensor, next_drive: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return decay * next_decay, drive * next_decay + next_drive


@triton.jit
def scan_tile(
    state: tl.tensor, decays: tl.tensor, drives: tl.tensor, places: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Scans `decay * state + drive` along the first axis, and returns all states and the last.

    `places` numbers that axis. Past a row's end the decay must be 1 and the drive 0.
    """
    TOKENS: tl.constexpr = decays.shape[0]
    history = tl.where(places == 0, decays * state[None] + drives, drives)
    if TOKENS > 1:
        _, history = tl.associative_scan((decays, history), 0, _follow)
    return history, tl.sum(tl.where(places == TOKENS - 1, history, 0.0), 0)
