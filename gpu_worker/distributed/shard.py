"""Which part of a model a rank holds."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    tp: int = 1
    pp: int = 1
    rank: int = 0
    # The ranks of its stage, on their devices. Only a rank's own shard has it.
    peers: "dist.ProcessGroup | None" = None

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    @property
    def stage(self) -> int:
        """Rank 0 is on the last, because it samples and answers."""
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
        """Spare ones go to the earlier stages: the last has the head and the sampler too."""
        count, num_spare = divmod(num_layers, self.pp)
        first = self.stage * count + min(self.stage, num_spare)
        return range(first, first + count + (self.stage < num_spare))

    def share(self, count: int) -> range:
        """Of heads or channels. Where there are fewer than ranks, neighbours repeat one."""
        first = self.tp_rank * count // self.tp
        return range(first, first + max(count // self.tp, 1))

    def vocabulary(self, vocab_size: int) -> slice:
        """Its size need not divide, so the last share may be short."""
        size = -(-vocab_size // self.tp)
        return slice(self.tp_rank * size, min((self.tp_rank + 1) * size, vocab_size))

    def all_reduce(self, part: Tensor) -> Tensor:
        """In place, over the ranks of its stage."""
        dist.all_reduce(part, group=self.peers)
        return part

    def all_gather(self, part: Tensor) -> Tensor:
        """From each of those ranks' [rows, columns] to [rows, tp * columns]."""
        parts = part.new_empty(self.tp, *part.shape)
        dist.all_gather(list(parts), part, group=self.peers)
        return parts.transpose(0, 1).flatten(1)


WHOLE = Shard()
