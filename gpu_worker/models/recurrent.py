"""Holds the parts that models with recurrent layers share."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import ModelSpec, StateShape
from octavo_api.v1.executor_pb2 import ModelConfig
from octavo_kernels.recurrent import causal_conv
from octavo_kernels.recurrent.tensors import RecurrentBatch

# These models have no limit on positions, but the worker's table of token ids needs a size.
MAX_POSITIONS = 1 << 20
_DEFAULT_CONTEXT = 1 << 15


@dataclass(frozen=True)
class RecurrentSpec(ModelSpec):
    """Each recurrent layer is a convolution and then a scan, and both keep state."""

    num_rnn_layers: int
    num_channels: int
    num_taps: int

    @property
    @abstractmethod
    def scan_state_sizes(self) -> tuple[int, ...]:
        """Return the shape of one layer's scan state, with the channels last."""

    @property
    def num_layers(self) -> int:
        return self.num_rnn_layers + len(self.layer_windows)

    @property
    def default_context(self) -> int:
        return min(_DEFAULT_CONTEXT, self.max_positions)

    @property
    def states(self) -> tuple[StateShape, ...]:
        num_layers, scan = self.num_rnn_layers, self.scan_state_sizes
        return (
            StateShape((num_layers, self.num_taps - 1, self.num_channels), False, split_axis=2),
            StateShape((num_layers, *scan), True, split_axis=len(scan)),
        )

    def share_of(self, shard: Shard) -> Self:
        return replace(super().share_of(shard), num_channels=self.num_channels // shard.tp)

    def describe(self) -> ModelConfig:
        config = super().describe()
        config.num_rnn_layers = self.num_rnn_layers
        if not self.layer_windows:
            config.num_heads = 0
        return config


def read_num_taps(config: Config, key: str) -> int:
    if (count := config.get(key, int, 4)) < 2:
        config.refuse(key, "it must be at least 2")
    return count


@dataclass(frozen=True)
class LayerState:
    """Holds one recurrent layer's state for every slot, bound to a step."""

    batch: RecurrentBatch
    conv: Tensor
    scan: Tensor

    @classmethod
    def of_layers(cls, step: ForwardStep) -> list[Self]:
        batch = RecurrentBatch.of(step.rows, step.inputs.context_lens)
        conv, scan = (pool.unbind(1) for pool in step.states)
        return [cls(batch, *own) for own in zip(conv, scan, strict=True)]


class CausalConv:
    def __init__(
        self,
        spec: RecurrentSpec,
        weights: Weights,
        shard: Shard,
        name: str,
        *,
        has_bias: bool,
        has_silu: bool,
    ) -> None:
        stored = weights.read(f"{name}.weight", spec.num_channels, 1, spec.num_taps)
        self._weight = shard.take(stored[:, 0]).T.contiguous()
        bias = weights.read(f"{name}.bias", spec.num_channels) if has_bias else None
        self._bias = None if bias is None else shard.take(bias)
        self._has_silu = has_silu

    def __call__(self, x: Tensor, state: LayerState) -> Tensor:
        return causal_conv(x, self._weight, self._bias, state.conv, state.batch, self._has_silu)
