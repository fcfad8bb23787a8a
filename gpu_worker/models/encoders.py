"""Defines what the runner needs from a model that has an encoder."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.cross_attention import CrossAttention
from gpu_worker.loading.config import Config
from gpu_worker.loading.pooling_plan import PoolingFolder
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.models.features import Part
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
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
    def num_input_ids(self) -> int:
        return self.vocab_size

    @property
    def parts(self) -> set[Part]:
        return super().parts | {Part.ENCODER}

    def split_sizes(self) -> dict[str, int]:
        return super().split_sizes() | {"encoder attention heads": self.num_encoder_heads}

    def share_of(self, shard: Shard) -> Self:
        own = super().share_of(shard)
        return replace(own, num_encoder_heads=self.num_encoder_heads // shard.tp)

    def with_pooling(self, folder: PoolingFolder, settings: WorkerSettings) -> Self:
        if folder.is_headless or settings.pooling != "auto" or settings.label_tokens:
            raise StartupError(
                f"{folder.declared or 'the model'} cannot be served with pooling: "
                "an encoder-decoder model only generates"
            )
        return self

    def describe(self) -> ModelConfig:
        config = super().describe()
        config.encoder.CopyFrom(self.encoder)
        return config


@dataclass(frozen=True)
class EncoderOnlySpec(EncoderSpec):
    num_token_types: int = field(default=0, kw_only=True)

    @property
    def num_input_ids(self) -> int:
        # A token of the second type, as in the second text of a pair, has vocab_size added.
        return self.vocab_size * (2 if self.num_token_types > 1 else 1)

    def with_pooling(self, folder: PoolingFolder, settings: WorkerSettings) -> Self:
        plan, encoder = folder.plan(self.hidden_size, False, settings), EncoderConfig()
        plan.config.has_token_types = self.num_token_types > 1
        encoder.CopyFrom(self.encoder)
        encoder.embedding_size, encoder.lowercases = plan.config.embedding_size, plan.lowercases
        encoder.max_tokens = min(encoder.max_tokens, plan.config.max_tokens or encoder.max_tokens)
        return replace(self, encoder=encoder, pooling=plan, max_positions=encoder.max_tokens)


class EncoderOnly(WithEncoder):
    def __init__(self, spec: EncoderOnlySpec, shard: Shard) -> None:
        super().__init__(spec, shard)
        self.cross_attentions = []

    def forward(self, step: ForwardStep) -> Tensor:
        raise NotImplementedError("an encoder-only model has no decoder")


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
