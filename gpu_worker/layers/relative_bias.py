"""The learned bias by distance that T5 and MPNet add to their attention scores."""

import math

import torch
from torch import Tensor

from gpu_worker.distributed.shard import Shard
from octavo_kernels.runtime.tensors import ScoreBias


def relative_bias(
    table: Tensor, shard: Shard, max_distance: int, num_positions: int, is_bidirectional: bool
) -> ScoreBias:
    """Spreads a table of [buckets, heads] over every distance, for this rank's heads.

    Near distances have a bucket each, and far ones share buckets that widen geometrically.
    """
    heads = shard.share(table.shape[1])
    table = table[:, heads.start : heads.stop]
    ahead = torch.arange(1 - num_positions, num_positions)
    # An encoder gives half of its buckets to the keys that lie ahead.
    count = len(table) // 2 if is_bidirectional else len(table)
    distances, num_near = ahead.abs(), count // 2
    shares = (distances.clamp(min=1) / num_near).log() / math.log(max_distance / num_near)
    far = (num_near + (shares * (count - num_near)).long()).clamp(max=count - 1)
    buckets = torch.where(distances < num_near, distances, far)
    buckets += count * (ahead > 0) * is_bidirectional
    return ScoreBias(table.float()[buckets.to(table.device)].T.contiguous(), is_relative=True)
