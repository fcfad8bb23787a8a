"""Holds what hybrid models share: layers of linear attention between those of full attention."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.linear_attention import share_heads
from gpu_worker.loading.config import Config
from gpu_worker.models.base import ModelSpec, StateShape
from gpu_worker.models.features import Part
from gpu_worker.models.recurrent import read_num_taps
from octavo_api.v1.executor_pb2 import ModelConfig
from octavo_kernels.recurrent.linear_tensors import MAX_DRAFTS, LinearShape

LINEAR = "linear_attention"


@dataclass(frozen=True)
class HybridSpec(ModelSpec):
    layer_kinds: tuple[str, ...]  # as transformers names them
    linear: LinearShape
    norm_eps: float

    @property
    @abstractmethod
    def conv_sections(self) -> tuple[int, ...]:
        """Return the widths of the queries, keys and values, in the convolution's order."""

    @property
    def num_layers(self) -> int:
        return len(self.layer_kinds)

    @property
    def states(self) -> tuple[StateShape, ...]:
        """List each tensor of `LinearState`, and then the slot's count of folded tokens."""
        num_layers = self.layer_kinds.count(LINEAR)
        (conv, _), *by_head = self.linear.state_sizes
        return (
            StateShape((num_layers, *conv), False, split_axis=2, sections=self.conv_sections),
            *(StateShape((num_layers, *sizes), wide, split_axis=1) for sizes, wide in by_head),
            # The count is an int32 in a float32's place. Its padding keeps snapshots aligned.
            StateShape((1, 4), True),
        )

    @property
    def parts(self) -> set[Part]:
        return super().parts - {Part.RECURRENT_STATE} | {Part.LINEAR_ATTENTION}

    @property
    def max_drafts(self) -> int:
        return min(super().max_drafts, MAX_DRAFTS)

    def own_index(self, index: int) -> int:
        """Number a layer among those of its kind."""
        return self.layer_kinds[:index].count(self.layer_kinds[index])

    def split_sizes(self) -> dict[str, int]:
        return super().split_sizes() | {"linear attention key heads": self.linear.num_key_heads}

    def share_of(self, shard: Shard) -> Self:
        return replace(super().share_of(shard), linear=share_heads(self.linear, shard))

    def describe(self) -> ModelConfig:
        config = super().describe()
        config.num_rnn_layers = self.layer_kinds.count(LINEAR)
        return config


def read_linear_shape(config: Config, sizes: tuple[str, str, str, str], taps: str) -> LinearShape:
    """`sizes` are the keys for the key heads, the value heads, the key dim and the value dim."""
    key_heads, value_heads, key_dim, value_dim = (config.get(key, int) for key in sizes)
    if value_heads % key_heads:
        config.refuse(sizes[0], f"it must divide {sizes[1]}")
    return LinearShape(key_heads, value_heads, key_dim, value_dim, read_num_taps(config, taps))
