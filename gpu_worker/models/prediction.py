"""The layer for multi-token prediction (MTP) that some checkpoints store beside the model."""

from typing import NamedTuple

from gpu_worker.layers.linear import Linear
from gpu_worker.layers.norm import RmsNorm
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import ModelSpec
from gpu_worker.models.decoder import Layer


class PredictionLayer(NamedTuple):
    """A decoder layer whose input mixes a token's embedding with the hidden state before it."""

    spec: ModelSpec  # Its first attention layer describes this one.
    layer: Layer  # whose KV is that of layer 0
    embedding_norm: RmsNorm
    hidden_norm: RmsNorm
    mix: Linear  # Its input has the embedding first.
    output_norm: RmsNorm

    @staticmethod
    def load(
        spec: ModelSpec,
        layer: Layer,
        weights: Weights,
        prefix: str,
        eps: float,
        names: tuple[str, str, str, str] = ("enorm", "hnorm", "eh_proj", "shared_head.norm"),
    ) -> "PredictionLayer":
        """Load the parts around `layer`, which have these names. The defaults are DeepSeek's."""
        size, (*inputs, mix, output) = spec.hidden_size, names
        first, second, last = (
            RmsNorm(weights, prefix + name, size, eps, layer.attention_norm.shift)
            for name in (*inputs, output)
        )
        # Quantised checkpoints often leave this one plain without saying so.
        linear = Linear.load(
            weights, prefix, 2 * size, {mix: size}, has_bias=False, is_sensitive=True
        )
        return PredictionLayer(spec, layer, first, second, linear, last)
