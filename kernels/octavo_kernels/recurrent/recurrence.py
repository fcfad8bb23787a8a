"""What the kernels with recurrent state share.

A scan is one launch with programs of two kinds. The first ones are in *lanes*, which take turns
at the rows with several tokens: each has few channels, so that one long prompt fills the GPU, and
walks its row in tiles. The others have many channels of a row with one token.
"""

import math

import triton
import triton.language as tl

from octavo_kernels.recurrent.tensors import ROW_WORDS, RecurrentBatch

LOG2_E = tl.constexpr(math.log2(math.e))
_ROW_WORDS = tl.constexpr(ROW_WORDS)
# About this many programs run at once. In a step with only decodes, the lanes are all idle.
_LANE_PROGRAMS = 512


def count_lanes(num_rows: int, lane_programs: int) -> int:
    return min(-(-_LANE_PROGRAMS // lane_programs), num_rows)


def plan_scan(
    batch: RecurrentBatch, width: int, long_channels: int, single_channels: int
) -> tuple[int, int]:
    """Returns the number of lanes, and the number of programs of both kinds."""
    num_rows, lane_programs = len(batch.rows), -(-width // long_channels)
    num_lanes = count_lanes(num_rows, lane_programs)
    return num_lanes, num_lanes * lane_programs + num_rows * -(-width // single_channels)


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
