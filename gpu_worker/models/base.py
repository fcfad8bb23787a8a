"""What the runner needs from a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.embedding import Embedding
from gpu_worker.layers.linear import Linear
from gpu_worker.layers.rope import Rope
from gpu_worker.loading.weights import Weights


class Model(ABC):
    embedding: Embedding
    head: Linear

    @abstractmethod
    def linears(self) -> list[Linear]:
        """Those between the embedding and the head."""

    @abstractmethod
    def forward(self, step: ForwardStep) -> Tensor:
        """Writes the step's KV, and returns the head's input for `step.inputs.last_tokens`."""

    def logits(self, hidden: Tensor, step: ForwardStep, out: Tensor | None = None) -> Tensor:
        return self.head(hidden, step.adapt_rows, out)


@dataclass(frozen=True)
class ModelSpec(ABC):
    """A checked config. It exists before any weight is fetched."""

    vocab_size: int
    hidden_size: int
    num_heads: int
    head_dim: int
    max_positions: int
    layer_kv_heads: tuple[int, ...]
    layer_windows: tuple[int, ...]  # as trained; 0 is full attention
    layer_ropes: tuple[Rope | None, ...]

    @property
    def num_kv_heads(self) -> int:
        """The most in any layer."""
        return max(self.layer_kv_heads)

    @abstractmethod
    def load(self, weights: Weights) -> Model: ...
