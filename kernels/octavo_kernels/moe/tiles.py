"""How a step's tokens are grouped by expert, and the sizes of the tiles that the groups are cut in.

A *pair* is a token and one of its k experts. Its number is `token * k + choice`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels.lora.tiles import LORA_TILE_SHAPES
from octavo_kernels.runtime.hardware import MATVEC_TOKEN_COUNTS, is_hopper

# Warm-up runs a step of each of these sizes, so a choice that depends only on them never compiles a
# kernel later.
_WARM_UP_TOKENS = sorted({*MATVEC_TOKEN_COUNTS, *(it.max_tokens for it in LORA_TILE_SHAPES)})


class GroupRule(NamedTuple):
    """The experts lie in equal groups, and a token's come from its best few groups."""

    num_groups: int
    num_kept_groups: int
    num_chosen: int
    is_normalized: bool  # whether the shares are made to add up to 1 before they are scaled
    scale: float


@dataclass(frozen=True)
class ExpertTileShape:
    pairs: int
    outputs: int
    input_bytes: int
    num_warps: int
    num_stages: int
    sorted_pairs: int  # how many the sort takes at a time


# With few tokens for each expert the matmuls only stream weights, which takes many programs.
_THIN = ExpertTileShape(16, 64, 256, num_warps=4, num_stages=4, sorted_pairs=512)
_MIDDLING = ExpertTileShape(64, 128, 128, num_warps=4, num_stages=4, sorted_pairs=2048)
_WIDE = ExpertTileShape(128, 256, 128, num_warps=8, num_stages=4, sorted_pairs=4096)


@dataclass(frozen=True)
class Routing:
    num_experts: int
    experts: Tensor  # [tokens, k] each pair's, or PADDING if it goes nowhere
    members: Tensor  # [pairs] those that go somewhere, by expert and then by number; then junk
    tiles: Tensor  # [n, 4] expert, first member, number of members (which may be 0), junk
    shape: ExpertTileShape


def expert_tile_shape(expert_ids: Tensor, num_experts: int, dtype: torch.dtype) -> ExpertTileShape:
    num_tokens, k = expert_ids.shape
    tokens_per_expert = next(n for n in _WARM_UP_TOKENS if num_tokens <= n) * k / num_experts
    if tokens_per_expert <= _THIN.pairs / 2:
        return _THIN
    # The wide tile needs Hopper's shared memory, and float32 would overflow its registers.
    can_be_wide = is_hopper(expert_ids.device) and dtype != torch.float32
    return _WIDE if can_be_wide and tokens_per_expert > _MIDDLING.pairs else _MIDDLING
