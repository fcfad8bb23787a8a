"""Chooses the tile and the number of splits for `four_bit_matmul`, by estimating their times."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from octavo_kernels.gemm.tiles import MAX_SPLITS


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int  # of one stage
    consumers: int
    # On an H200, a program takes this long for 64 outputs and 256 inputs of the tile.
    microseconds: float


class Plan(NamedTuple):
    tile: Tile
    splits: int


_TILES = (
    Tile(16, 128, 256, 2, 0.28),
    Tile(16, 256, 256, 4, 0.26),
    Tile(32, 128, 256, 2, 0.30),
    Tile(32, 256, 256, 4, 0.28),
    Tile(64, 128, 256, 2, 0.43),
    Tile(64, 192, 256, 3, 0.42),
    Tile(64, 256, 256, 4, 0.42),
    Tile(128, 128, 128, 2, 0.70),
    Tile(128, 256, 128, 2, 0.70),
    Tile(256, 128, 128, 2, 1.30),
)
# A second kernel adds the splits. It takes this long to start, and this long for a million sums.
_ADDING_START, _ADDING_MILLION = 1.0, 1.1
# Each piece of work takes this long for 64 outputs, beyond its main loop.
_WORK_START = 0.5


def _estimate(plan: Plan, num_tokens: int, num_outputs: int, num_inputs: int, sms: int) -> float:
    """Returns the matmul's time in microseconds, less what all plans spend alike."""
    tile, splits = plan
    num_work = -(-num_tokens // tile.tokens) * -(-num_outputs // tile.outputs) * splits
    own_inputs = -(-num_inputs // (tile.inputs * splits)) * tile.inputs
    work = (_WORK_START + tile.microseconds * own_inputs / 256) * tile.outputs / 64
    adding = _ADDING_START + _ADDING_MILLION * splits * num_tokens * num_outputs / 1e6
    return -(-num_work // sms) * work + (adding if splits > 1 else 0)


def _fastest(tiles: Sequence[Tile], num_tokens: int, shape: tuple[int, int], sms: int) -> Plan:
    plans = (
        Plan(tile, splits)
        for tile in tiles
        for splits in range(1, min(-(-shape[1] // tile.inputs), MAX_SPLITS) + 1)
    )
    return min(plans, key=lambda plan: _estimate(plan, num_tokens, *shape, sms))


@cache
def plan_class(most_tokens: int | None, shape: tuple[int, int], sms: int) -> Plan:
    """Returns the plan for a class of token counts. `shape` is the outputs and the inputs."""
    if most_tokens is None:
        return Plan(_TILES[-1], 1)
    tiles = [it for it in _TILES if min(most_tokens, 64) <= it.tokens <= most_tokens]
    return _fastest(tiles, most_tokens, shape, sms)


@lru_cache(4096)
def plan_splits(tile: Tile, num_tokens: int, shape: tuple[int, int], sms: int) -> Plan:
    """The number of splits is not compiled in, so it may depend on the exact number of tokens."""
    return _fastest([tile], num_tokens, shape, sms)
