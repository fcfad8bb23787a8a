"""GPT-2."""

from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.activations import Activation, read_activation
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.layers.norm import LayerNorm, Norm
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model, ModelSpec

_EMBEDDING = "transformer.wte"
# These are transformers' defaults for keys that config.json omits.
_DEFAULTS = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
# transformers also takes the other families' names for the sizes, and prefers them.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


@dataclass(frozen=True)
class Gpt2Spec(ModelSpec):
    norm_eps: float
    activation: Activation
    attention_scales: tuple[float, ...]  # by layer

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return Gpt2(self, weights, shard)


def read_spec(config: Config) -> Gpt2Spec:
    aliased = {key: size for name, key in _ALIASES.items() if (size := config.optional(name, int))}
    config = Config({**config.values, **aliased}).with_defaults(_DEFAULTS)
    config.require("add_cross_attention", False)
    config.require("per_layer_config", None, {})
    hidden_size, num_heads = config.get("n_embd", int), config.get("n_head", int)
    if hidden_size % (2 * num_heads):
        config.refuse("n_head", "it must divide n_embd into heads of even size")
    head_dim, num_layers = hidden_size // num_heads, config.get("n_layer", int)
    scale = head_dim**-0.5 if config.get("scale_attn_weights", bool, True) else 1.0
    is_by_depth = config.get("scale_attn_by_inverse_layer_idx", bool, False)
    return Gpt2Spec(
        vocab_size=config.get("vocab_size", int),
        hidden_size=hidden_size,
        num_heads=num_heads,
        head_dim=head_dim,
        max_positions=config.get("n_positions", int),
        layer_kv_heads=(num_heads,) * num_layers,
        layer_windows=(0,) * num_layers,
        layer_ropes=(None,) * num_layers,
        mlp_size=config.get("n_inner", int, 4 * hidden_size),
        norm_eps=config.get("layer_norm_epsilon", float, 1e-5),
        is_tied=config.get("tie_word_embeddings", bool, True),
        activation=read_activation(config, "activation_function", "gelu_new"),
        attention_scales=tuple(scale / (i + 1 if is_by_depth else 1) for i in range(num_layers)),
    )


class _Layer:
    def __init__(self, spec: Gpt2Spec, weights: Weights, shard: Shard, index: int) -> None:
        own_index = shard.layers(len(spec.layer_windows)).index(index)
        prefix, hidden = f"transformer.h.{index}.", spec.hidden_size
        linear = partial(Linear.load, weights, prefix, has_bias=True, is_transposed=True)
        self.attention_norm = LayerNorm(weights, f"{prefix}ln_1", spec.hidden_size, spec.norm_eps)
        self.qkv = linear(
            hidden, {"attn.c_attn": 3 * hidden}, ColumnParallel(shard, spec.head_dim, 3)
        )
        self.attention = SelfAttention(own_index, spec.attention_scales[index])
        self.output = linear(hidden, {"attn.c_proj": hidden}, RowParallel(shard))
        self.mlp_norm = LayerNorm(weights, f"{prefix}ln_2", spec.hidden_size, spec.norm_eps)
        self.up = linear(hidden, {"mlp.c_fc": spec.mlp_size}, ColumnParallel(shard))
        self.down = linear(spec.mlp_size, {"mlp.c_proj": hidden}, RowParallel(shard))


class Gpt2(Model):
    def __init__(self, spec: Gpt2Spec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        self._activation = spec.activation
        self._load_embedding(weights, _EMBEDDING)
        if shard.is_first:
            shape = (spec.max_positions, spec.hidden_size)
            self._positions = weights.read("transformer.wpe.weight", *shape)
        self._layers = [
            _Layer(spec, weights, shard, i) for i in shard.layers(len(spec.layer_windows))
        ]
        if shard.is_last:
            self._norm = LayerNorm(weights, "transformer.ln_f", spec.hidden_size, spec.norm_eps)
            self._load_head(weights, _EMBEDDING)

    def linears(self) -> list[Linear]:
        return [part for it in self._layers for part in (it.qkv, it.output, it.up, it.down)]

    def norms(self) -> list[Norm]:
        own = (part for it in self._layers for part in (it.attention_norm, it.mlp_norm))
        return [*own, self._norm] if self.shard.is_last else [*own]

    def forward(self, step: ForwardStep) -> Tensor:
        adapt = step.adapt_tokens
        if (x := step.stage_input) is None:
            x = step.embed(self.embedding)
            x += F.embedding(step.inputs.positions, self._positions)
        for layer in self._layers:
            attended = layer.attention(layer.qkv(layer.attention_norm(x, adapt), adapt), step)
            x += layer.output(attended, adapt)
            up = layer.up(layer.mlp_norm(x, adapt), adapt)
            x += layer.down(self._activation(up), adapt)
        if not self.shard.is_last:
            return x
        return self._norm(x.index_select(0, step.inputs.last_tokens), step.adapt_rows)


FAMILIES = {"gpt2": Family(("GPT2LMHeadModel",), read_spec)}
