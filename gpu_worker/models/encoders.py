"""Defines what the runner needs from a model that has an encoder."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.cross_attention import CrossAttention
from gpu_worker.loading.config import Config
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.models.features import Part
from octavo_api.v1.executor_pb2 import EncoderConfig, ModelConfig


class EncoderInputs(NamedTuple):
    """Holds what an encoder may need beside its step, whose rows are whole inputs."""

    features: Tensor | None  # [rows, frames, feature size]
    by_language: dict[int, Tensor]  # the places of each one's tokens


class WithEncoder(Model):
    cross_attentions: list[CrossAttention]  # one for each of the decoder's layers

    @abstractmethod
    def encode(self, step: ForwardStep, inputs: EncoderInputs) -> Tensor:
        """Return [tokens, hidden size]. Every layer uses the step's one cache, with no mask."""

    def pool(self, hidden: Tensor, step: ForwardStep) -> Tensor:
        """Return float32 [rows, embedding size]. Only a model with an embedding size has this."""
        raise NotImplementedError


@dataclass(frozen=True)
class EncoderSpec(ModelSpec):
    """The `layer_` fields describe the decoder, if there is one."""

    encoder: EncoderConfig
    num_encoder_layers: int
    num_encoder_heads: int
    encoder_head_dim: int

    @property
    def num_layers(self) -> int:
        return self.num_encoder_layers + len(self.layer_windows)

    @property
    def has_decoder(self) -> bool:
        return self.encoder.has_decoder

    @property
    def parts(self) -> set[Part]:
        return super().parts | {Part.ENCODER}

    def split_sizes(self) -> dict[str, int]:
        return super().split_sizes() | {"encoder attention heads": self.num_encoder_heads}

    def share_of(self, shard: Shard) -> Self:
        own = super().share_of(shard)
        return replace(own, num_encoder_heads=self.num_encoder_heads // shard.tp)

    def describe(self) -> ModelConfig:
        config = super().describe()
        config.encoder.CopyFrom(self.encoder)
        return config


def read_id(config: Config, key: str, limit: int) -> int | None:
    """Read a token id, which unlike a size may be 0. Return None if it is absent or null."""
    value = config.values.get(key)
    if value is not None and not (type(value) is int and 0 <= value < limit):
        config.refuse(key, f"expected an id below {limit}")
    return value


def read_heads(config: Config, key: str, hidden_size: int) -> tuple[int, int]:
    """Return the number of attention heads and their size."""
    num_heads = config.get(key, int)
    if hidden_size % (2 * num_heads):
        config.refuse(key, "it must divide the hidden size into heads of even size")
    return num_heads, hidden_size // num_heads
