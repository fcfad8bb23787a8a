"""Says which part of a model a rank holds under tensor parallelism and pipeline parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    tp: int = 1
    pp: int = 1
    rank: int = 0
    # The tensor-parallel group of the rank's stage. Only a process's own shard has one.
    peers: "dist.ProcessGroup | None" = None

    @property
    def is_split(self) -> bool:
        """Say whether layers take the path of tensor parallelism, as even a group of one does."""
        return self.tp > 1 or self.peers is not None

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    @property
    def stage(self) -> int:
        """Return the pipeline stage. Rank 0 is on the last, because it samples and answers."""
        return self.pp - 1 - self.rank // self.tp

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.rank < self.tp

    def of_rank(self, rank: int) -> "Shard":
        return Shard(self.tp, self.pp, rank)

    def layers(self, num_layers: int) -> range:
        """Return the stage's layers. Earlier stages take any spare, as the last has the head."""
        count, num_spare = divmod(num_layers, self.pp)
        first = self.stage * count + min(self.stage, num_spare)
        return range(first, first + count + (self.stage < num_spare))

    def share(self, count: int) -> range:
        """Return the rank's heads or channels. With fewer than there are ranks, some repeat."""
        first = self.tp_rank * count // self.tp
        return range(first, first + max(count // self.tp, 1))

    def runs(self, sections: Sequence[int]) -> tuple[slice, ...]:
        """Return the rank's share of each section of an axis, given the sections' sizes."""
        shares = zip(accumulate(sections, initial=0), map(self.share, sections), strict=False)
        return tuple(slice(first + own.start, first + own.stop) for first, own in shares)

    def take(self, whole: Tensor, sections: Sequence[int] = ()) -> Tensor:
        """Copy the rank's share of a tensor's first axis, or of each section of that axis."""
        return torch.cat([whole[run] for run in self.runs(sections or [len(whole)])])

    def vocabulary(self, vocab_size: int) -> slice:
        """Return the rank's token ids. The last rank gets fewer if the size does not divide."""
        size = -(-vocab_size // self.tp)
        return slice(self.tp_rank * size, min((self.tp_rank + 1) * size, vocab_size))

    def all_reduce(self, part: Tensor) -> Tensor:
        """Sum a tensor in place over the ranks of the stage."""
        dist.all_reduce(part, group=self.peers)
        return part

    def all_gather(self, part: Tensor) -> Tensor:
        """Join the [rows, columns] of each of the stage's ranks into [rows, tp * columns]."""
        parts = part.new_empty(self.tp, *part.shape)
        dist.all_gather(list(parts), part, group=self.peers)
        return parts.transpose(0, 1).flatten(1)


WHOLE = Shard()
