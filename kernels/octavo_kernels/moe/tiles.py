"""How a step's tokens are grouped by expert, and how many of them a tile of a group holds.

A *pair* is a token and one of its k experts. Its number is `token * k + choice`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels.lora.tiles import LORA_TILE_SHAPES
from octavo_kernels.runtime.hardware import (
    MATVEC_TOKEN_COUNTS,
    MAX_MATVEC_TOKENS,
    THIN_TOKEN_COUNTS,
    is_hopper,
)

# Warm-up runs a step of each of these sizes, so a choice that depends only on them never compiles a
# kernel later.
_WARM_UP_TOKENS = sorted({*MATVEC_TOKEN_COUNTS, *(it.max_tokens for it in LORA_TILE_SHAPES)})
# A tile's size is the first of these that is at least twice an expert's average number of pairs.
_TILE_PAIRS = (16, 32, 64, 128)
# While there are this many experts for each pair, few pairs have an expert in common.
_MIN_EXPERTS_PER_UNSORTED_PAIR = 4


class GroupRule(NamedTuple):
    """The experts lie in equal groups, and a token's come from its best few groups."""

    num_groups: int
    num_kept_groups: int
    num_chosen: int
    is_normalized: bool  # whether the shares are made to add up to 1 before they are scaled
    scale: float


@dataclass(frozen=True)
class Routing:
    """A routing that is not sorted has each pair read its expert's weights for itself."""

    num_experts: int
    experts: Tensor  # int32 [tokens, k]. A sorted routing has PADDING for a pair that goes nowhere.


@dataclass(frozen=True)
class SortedRouting(Routing):
    members: Tensor  # [pairs] those that go somewhere, by expert and then by number; then junk
    # Each of the [n, 4] is an expert, its first member, its number of members, and junk. Spare
    # tiles come last and have no members.
    tiles: Tensor
    # These [2] are the number of tiles in use, and a counter that is 0 between kernels.
    counters: Tensor
    tile_pairs: int  # the most members that a tile has


def token_class(num_tokens: int) -> int:
    """Returns the size of the warm-up step whose kernels serve this many tokens."""
    return next(count for count in _WARM_UP_TOKENS if num_tokens <= count)


def is_worth_sorting(expert_ids: Tensor, num_experts: int) -> bool:
    """Returns whether enough pairs are likely to share an expert. `expert_ids` is [tokens, k]."""
    # The unsorted kernels serve any number of tokens. Warm-up runs both kinds, since the answer is
    # always the same for its smallest steps and for the next size.
    num_tokens = len(expert_ids)
    is_dense = expert_ids.numel() * _MIN_EXPERTS_PER_UNSORTED_PAIR > num_experts
    return num_tokens >= THIN_TOKEN_COUNTS[0] or (num_tokens > MAX_MATVEC_TOKENS and is_dense)


def count_tile_pairs(expert_ids: Tensor, num_experts: int, dtype: torch.dtype) -> int:
    num_tokens, k = expert_ids.shape
    average = token_class(num_tokens) * k / num_experts
    # The widest tile needs Hopper's shared memory, and float32 would overflow its registers.
    can_be_wide = is_hopper(expert_ids.device) and dtype != torch.float32
    sizes = _TILE_PAIRS if can_be_wide else _TILE_PAIRS[:-1]
    return next((size for size in sizes if size >= 2 * average), sizes[-1])
