"""Defines what the runner needs from a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.adaptable import Adapt
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.embedding import Embedding
from gpu_worker.layers.linear import Linear
from gpu_worker.layers.norm import Norm
from gpu_worker.layers.pooling import Pooler
from gpu_worker.layers.rope import Rope
from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles
from gpu_worker.loading.pooling_plan import CAUSAL_HEAD, HeadLayout, PoolingFolder, PoolingPlan
from gpu_worker.loading.weights import Renaming, Weights
from gpu_worker.models.features import Feature, Part, unsupported_features
from gpu_worker.vision.encoder import VisionEncoder
from gpu_worker.vision.spec import VisionSpec
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from octavo_api.v1.executor_pb2 import ModelConfig
from octavo_api.wire.limits import MAX_DRAFT_TOKENS


class Model(ABC):
    """Holds one rank's shard of a model. Its caches are numbered from the shard's first layer."""

    embedding: Embedding  # only on the first stage
    head: Linear  # only on the last
    vision_encoder: VisionEncoder | None = None  # only on the first
    pooler: Pooler | None = None  # An encoder-decoder model has none.

    def __init__(self, spec: "ModelSpec", shard: Shard) -> None:
        self.shard = shard
        self.num_spare_ids = spec.num_spare_ids
        self._spec = spec

    @abstractmethod
    def linears(self) -> list[Linear]:
        """List the linear layers between the embedding and the head."""

    def norms(self) -> list[Norm]:
        """List the norms whose weights an adapter may replace."""
        return []

    @abstractmethod
    def forward(self, step: ForwardStep) -> Tensor:
        """Writes the step's KV, and returns the head's input for `step.inputs.last_tokens`.

        An earlier stage returns the next one's `stage_input` instead.
        """

    def logits(self, hidden: Tensor, adapt: Adapt, out: Tensor | None = None) -> Tensor:
        return self.head(hidden, adapt, out)

    def _load_embedding(self, weights: Weights, name: str, scale: float = 1.0) -> None:
        spec = self._spec
        if spec.is_tied:
            weights.tie(f"{name}.weight", "lm_head.weight")
        if self.shard.is_first:
            shape = (spec.vocab_size, spec.hidden_size)
            self.embedding = Embedding.load(
                weights, name, shape, self.shard, scale, spec.num_spare_ids
            )

    def _load_head(self, weights: Weights, embedding_name: str) -> None:
        spec, shard = self._spec, self.shard
        tied = self.embedding.weight if shard.is_first else f"{embedding_name}.weight"
        shape = (spec.vocab_size, spec.hidden_size)
        self.head = Linear.load_head(
            weights, shape, shard, tied if spec.is_tied else None, spec.num_spare_ids
        )


class CacheSpec(NamedTuple):
    """What one attention layer caches. Layers with equal specs share a pool and a block table.

    Groups are numbered in the sorted order of their specs, and stored blocks rely on that order.
    """

    window_tokens: int  # 0 is full attention
    num_kv_heads: int
    head_dim: int
    # Each token and head has a key and a value, or just one latent vector under MLA.
    kv_factor: int = 2

    @property
    def values_per_token(self) -> int:
        return self.kv_factor * self.num_kv_heads * self.head_dim


class StateShape(NamedTuple):
    """Describes what each sequence keeps in its slot, for all recurrent layers of one kind."""

    sizes: tuple[int, ...]  # the layers first
    is_float32: bool  # or else in the model's dtype
    # Tensor parallelism shares out this axis. With 0, every rank has the same tensor.
    split_axis: int = 0
    sections: tuple[int, ...] = ()  # the sizes of that axis's parts, if each is shared out alone

    def joined(self, tp: int) -> "StateShape":
        """Return the shape that one rank would have, if each of `tp` ranks has this one."""
        if not (axis := self.split_axis):
            return self
        sizes = (*self.sizes[:axis], tp * self.sizes[axis], *self.sizes[axis + 1 :])
        return self._replace(sizes=sizes, sections=tuple(tp * it for it in self.sections))

    def num_bytes(self, model_dtype: torch.dtype) -> int:
        return math.prod(self.sizes) * (torch.float32 if self.is_float32 else model_dtype).itemsize


@dataclass(frozen=True)
class ModelSpec(ABC):
    """A checked config. It exists before any weight is fetched.

    The `layer_` fields describe the layers that attend, and may be empty.
    """

    # The cache has this many vectors for each token and KV head: 2, or 1 under MLA.
    kv_factor: ClassVar[int] = 2

    vocab_size: int
    hidden_size: int
    num_heads: int
    head_dim: int
    mlp_size: int
    max_positions: int
    is_tied: bool
    layer_kv_heads: tuple[int, ...]
    layer_windows: tuple[int, ...]  # as trained; 0 is full attention
    layer_ropes: tuple[Rope | None, ...]
    vision: VisionSpec | None = field(default=None, kw_only=True)
    # This finds a language model's tensors within a multimodal checkpoint of another type.
    renaming: Renaming | None = field(default=None, kw_only=True)
    # The last ids of `vocab_size`, which the checkpoint lacks. They are for adapters' added tokens.
    num_spare_ids: int = field(default=0, kw_only=True)
    # How transformers builds the family's classification head, whether or not this model has one.
    head_layout: HeadLayout = field(default=CAUSAL_HEAD, kw_only=True)
    pooling: PoolingPlan | None = field(default=None, kw_only=True)

    @property
    def num_kv_heads(self) -> int:
        """Return the most KV heads of any layer."""
        return max(self.layer_kv_heads, default=0)

    @property
    def num_layers(self) -> int:
        """Count the layers of every kind, and not only those that attend."""
        return len(self.layer_windows)

    @property
    def default_context(self) -> int:
        """Return the context limit that applies without --max-model-len."""
        return self.max_positions

    @property
    def layer_caches(self) -> tuple[CacheSpec, ...]:
        """Declare each attention layer's cache. Override this if the layers' head sizes differ."""
        return tuple(
            CacheSpec(window, num_kv_heads, self.head_dim, self.kv_factor)
            for window, num_kv_heads in zip(self.layer_windows, self.layer_kv_heads, strict=True)
        )

    @property
    def states(self) -> tuple[StateShape, ...]:
        """Declare what the recurrent layers keep for each sequence."""
        return ()

    @property
    def has_expandable_latents(self) -> bool:
        """Say whether its MLA layers can attend to expanded keys and values in long prefills."""
        return False

    @property
    def has_decoder(self) -> bool:
        """Say whether the model generates tokens, which an encoder-only model does not."""
        return True

    @property
    def parts(self) -> set[Part]:
        """Name the model's kinds of layer and cache, from which its features follow."""
        parts = {Part.LATENT_KV if it.kv_factor == 1 else Part.PAGED_KV for it in self.layer_caches}
        return parts | ({Part.RECURRENT_STATE} if self.states else set())

    @property
    def max_drafts(self) -> int:
        """Return the most drafts that one sequence can have verified in a step."""
        return MAX_DRAFT_TOKENS if self.supports(Feature.SPECULATION) else 0

    def supports(self, feature: Feature) -> bool:
        return feature not in unsupported_features(self.parts)

    def split_sizes(self) -> dict[str, int]:
        """Name the sizes that tensor parallelism divides evenly among the ranks."""
        return {"attention heads": self.num_heads, "MLP channels": self.mlp_size}

    def check_split(self, shard: Shard) -> None:
        """Raise StartupError unless the model divides among that many ranks."""
        tp = shard.tp
        if shard.pp > self.num_layers:
            raise StartupError(f"--pp {shard.pp} exceeds the model's {self.num_layers} layers")
        num_fed = len(self.vision.deepstack_blocks) if self.vision and self.vision.is_loaded else 0
        if num_fed > min(len(shard.of_rank(0).layers(self.num_layers)), self.num_layers - 1):
            raise StartupError(
                f"DeepStack feeds {num_fed} layers, which must be on the first stage of --pp "
                "and before the model's last layer"
            )
        for what, count in self.split_sizes().items():
            if count % tp:
                raise StartupError(f"--tp {tp} does not divide the model's {count} {what}")
        for count in self.layer_kv_heads:
            if count % tp and tp % count:
                raise StartupError(
                    f"--tp {tp} neither divides the model's {count} KV heads "
                    "nor is a multiple of them"
                )
        if shard.of_rank(tp - 1).vocabulary(self.vocab_size).start >= self.vocab_size:
            raise StartupError(f"--tp {tp} leaves a rank none of the {self.vocab_size} token ids")

    def share_of(self, shard: Shard) -> Self:
        """Describe the caches of one rank: its own heads, and its own layers numbered from 0."""
        layers = shard.layers(len(self.layer_windows))
        return replace(
            self,
            num_heads=self.num_heads // shard.tp,
            layer_kv_heads=tuple(len(shard.share(self.layer_kv_heads[i])) for i in layers),
            layer_windows=tuple(self.layer_windows[i] for i in layers),
            layer_ropes=tuple(self.layer_ropes[i] for i in layers),
        )

    def with_files(self, files: ModelFiles) -> Self:
        """Return the spec with what it needs from files other than config.json."""
        return replace(self, vision=self.vision.with_files(files)) if self.vision else self

    def with_pooling(self, folder: PoolingFolder, settings: WorkerSettings) -> Self:
        plan = folder.plan(self.hidden_size, True, settings)
        if max(plan.label_token_ids, default=0) >= self.vocab_size:
            raise StartupError(f"a label token's id must be below {self.vocab_size}")
        return replace(self, pooling=plan)

    def with_spare_ids(self, count: int) -> Self:
        return replace(self, vocab_size=self.vocab_size + count, num_spare_ids=count)

    def without_vision_encoder(self) -> Self:
        return replace(self, vision=self.vision and replace(self.vision, is_loaded=False))

    def from_other_files(self) -> bytes:
        """Serialise what `with_files` added, since workers that differ in it answer otherwise."""
        config = self.describe()
        pooling = self.pooling.digest() if self.pooling else b""
        return config.images.SerializeToString() + config.encoder.SerializeToString() + pooling

    def processors(self) -> dict[str, Callable[..., object]]:
        """Return the model's own logits processors by name. Call this after `with_files`."""
        return {}

    def describe(self) -> ModelConfig:
        config = ModelConfig(
            vocab_size_padded=self.vocab_size,
            num_attention_layers=len(self.layer_windows),
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_dim,
            hidden_size=self.hidden_size,
            has_key_only_cache=self.kv_factor == 1,
            pooling=self.pooling.config if self.pooling else None,
        )
        if self.vision:
            config.MergeFrom(self.vision.describe())
        return config

    @abstractmethod
    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model: ...


class Family(NamedTuple):
    """Says how to read one model type. A model file lists its families in FAMILIES."""

    architectures: tuple[str, ...]  # transformers' classes. The first is the default.
    read_spec: Callable[[Config], ModelSpec]
    overflows_float16: bool = False  # whether its published weights give activations above 65504
