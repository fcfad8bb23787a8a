"""BART, and the layers that Whisper has too."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.activations import Activation, read_activation
from gpu_worker.layers.adaptable import Adapt
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.cross_attention import CrossAttention, unless_skipped
from gpu_worker.layers.embedding import Embedding
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.layers.norm import LayerNorm
from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model
from gpu_worker.models.encoders import EncoderInputs, EncoderSpec, WithEncoder, read_heads, read_id
from octavo_api.v1.executor_pb2 import EncoderConfig

NORM_EPS = 1e-5
# BART's position embeddings begin with two rows that are never read.
_FIRST_POSITION = 2
# These are transformers' defaults for keys that config.json omits.
_DEFAULTS = {
    "vocab_size": 50265,
    "max_position_embeddings": 1024,
    "d_model": 1024,
    "decoder_start_token_id": 2,
    **{
        f"{stack}_{key}": size
        for stack in ("encoder", "decoder")
        for key, size in (("layers", 12), ("ffn_dim", 4096), ("attention_heads", 16))
    },
}


@dataclass(frozen=True)
class BartSpec(EncoderSpec):
    is_pre_norm: ClassVar[bool] = False
    has_key_bias: ClassVar[bool] = True

    encoder_mlp_size: int
    activation: Activation
    embedding_scale: float

    def split_sizes(self) -> dict[str, int]:
        return super().split_sizes() | {"encoder MLP channels": self.encoder_mlp_size}

    def with_files(self, files: ModelFiles) -> Self:
        """A token that must be generated first joins the decoder's prompt."""
        own = files.read_json("generation_config.json", is_required=False)
        # Older folders keep such settings with the model's.
        settings = Config(own or files.read_json("config.json"))
        if (forced := read_id(settings, "forced_bos_token_id", self.vocab_size)) is None:
            return self
        encoder = EncoderConfig()
        encoder.CopyFrom(self.encoder)
        encoder.decoder_start_ids.append(forced)
        return replace(self, encoder=encoder)

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return Bart(self, weights, shard)


def read_sizes(config: Config, encoder: EncoderConfig) -> dict[str, Any]:
    """Read the spec's fields that BART and Whisper spell alike, and complete `encoder`."""
    vocab_size, hidden_size = config.get("vocab_size", int), config.get("d_model", int)
    num_heads, head_dim = read_heads(config, "decoder_attention_heads", hidden_size)
    encoder_heads = read_heads(config, "encoder_attention_heads", hidden_size)
    num_layers = config.get("decoder_layers", int)
    if (start_id := read_id(config, "decoder_start_token_id", vocab_size)) is None:
        config.refuse("decoder_start_token_id", "expected an id")
    encoder.has_decoder = True
    encoder.decoder_start_ids.append(start_id)
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_heads": num_heads,
        "head_dim": head_dim,
        "mlp_size": config.get("decoder_ffn_dim", int),
        "is_tied": config.get("tie_word_embeddings", bool, True),
        "layer_kv_heads": (num_heads,) * num_layers,
        "layer_windows": (0,) * num_layers,
        "layer_ropes": (None,) * num_layers,
        "encoder": encoder,
        "num_encoder_layers": config.get("encoder_layers", int),
        "num_encoder_heads": encoder_heads[0],
        "encoder_head_dim": encoder_heads[1],
        "encoder_mlp_size": config.get("encoder_ffn_dim", int),
        "activation": read_activation(config, "activation_function", "gelu"),
    }


def read_spec(config: Config) -> BartSpec:
    config = config.with_defaults(_DEFAULTS)
    limit = config.get("max_position_embeddings", int)
    sizes = read_sizes(config, EncoderConfig(max_tokens=limit))
    scale = sizes["hidden_size"] ** 0.5 if config.get("scale_embedding", bool, False) else 1.0
    return BartSpec(**sizes, max_positions=limit, embedding_scale=scale)


class _Block(NamedTuple):
    run: Callable[[Tensor, ForwardStep], Tensor]
    norm: LayerNorm
    is_cross: bool = False


def _load_projection(
    spec: BartSpec, weights: Weights, split: ColumnParallel, prefix: str, *names: str
) -> Linear:
    """Fuse the named query, key and value projections. Whisper's keys have no bias."""
    size = spec.hidden_size
    parts = {f"{name}_proj": size for name in names}
    linear = Linear.load(weights, prefix, size, parts, split, has_bias=False)
    biases = [
        weights.read(f"{name}.bias", size, index=cut.rows)
        if spec.has_key_bias or not name.endswith("k_proj")
        else torch.zeros(cut.num_rows, dtype=weights.dtype, device=weights.device)
        for name, cut in linear.cuts.items()
    ]
    linear.bias = torch.cat(biases)
    return linear


class _Layer:
    def __init__(
        self, spec: BartSpec, weights: Weights, shard: Shard, stack: str, index: int
    ) -> None:
        self._activation = spec.activation
        prefix, hidden = f"model.{stack}.layers.{index}.", spec.hidden_size
        is_decoder = stack == "decoder"
        head_dim = spec.head_dim if is_decoder else spec.encoder_head_dim
        norm = partial(LayerNorm, weights, size=hidden, eps=NORM_EPS)
        project = partial(_load_projection, spec, weights, ColumnParallel(shard, head_dim))
        linear, summed = partial(Linear.load, weights, has_bias=True), RowParallel(shard)
        self._qkv = project(f"{prefix}self_attn.", "q", "k", "v")
        self._attention = SelfAttention(index * is_decoder, head_dim**-0.5)
        self._output = linear(f"{prefix}self_attn.", hidden, {"out_proj": hidden}, summed)
        self._attention_norm = norm(f"{prefix}self_attn_layer_norm")
        self.linears, self.cross = [self._qkv, self._output], None
        if is_decoder:
            own = f"{prefix}encoder_attn."
            output = linear(own, hidden, {"out_proj": hidden}, summed)
            parts = [project(own, "q"), project(own, "k", "v"), output]
            self.cross = CrossAttention(index, head_dim**-0.5, *parts)
            self._cross_norm = norm(f"{prefix}encoder_attn_layer_norm")
            self.linears += parts
        size = spec.mlp_size if is_decoder else spec.encoder_mlp_size
        self._up = linear(prefix, hidden, {"fc1": size}, ColumnParallel(shard))
        self._down = linear(prefix, size, {"fc2": hidden}, summed)
        self._mlp_norm = norm(f"{prefix}final_layer_norm")
        self.linears += (self._up, self._down)

    def blocks(self) -> list[_Block]:
        crossing = [_Block(self.cross, self._cross_norm, True)] if self.cross else []
        attending = _Block(self._attend, self._attention_norm)
        return [attending, *crossing, _Block(self._mlp, self._mlp_norm)]

    def _attend(self, x: Tensor, step: ForwardStep) -> Tensor:
        adapt = step.adapt_tokens
        return self._output(self._attention(self._qkv(x, adapt), step), adapt)

    def _mlp(self, x: Tensor, step: ForwardStep) -> Tensor:
        adapt = step.adapt_tokens
        return self._down(self._activation(self._up(x, adapt)), adapt)


class Stack:
    """Runs an encoder or a decoder, starting from its embedded tokens."""

    def __init__(
        self, spec: BartSpec, weights: Weights, shard: Shard, name: str, first_position: int
    ) -> None:
        is_decoder, prefix = name == "decoder", f"model.{name}."
        num_positions = spec.max_positions if is_decoder else spec.encoder.max_tokens
        shape = (first_position + num_positions, spec.hidden_size)
        self._positions = weights.read(f"{prefix}embed_positions.weight", *shape)[first_position:]
        count = len(spec.layer_windows) if is_decoder else spec.num_encoder_layers
        layers = [_Layer(spec, weights, shard, name, index) for index in range(count)]
        self._blocks = [block for layer in layers for block in layer.blocks()]
        norm = "layer_norm" if spec.is_pre_norm else "layernorm_embedding"
        self._norm = LayerNorm(weights, prefix + norm, spec.hidden_size, NORM_EPS)
        self._is_pre_norm = spec.is_pre_norm
        self.linears = [part for layer in layers for part in layer.linears]
        self.cross_attentions = [layer.cross for layer in layers if layer.cross]

    def __call__(self, x: Tensor, step: ForwardStep) -> Tensor:
        x = x + F.embedding(step.inputs.positions, self._positions)
        return self._norms_first(x, step) if self._is_pre_norm else self._norms_last(x, step)

    def _norms_first(self, x: Tensor, step: ForwardStep) -> Tensor:
        residual = None
        for run, norm, is_cross in self._blocks:
            x, residual = norm.add(x, residual)
            x = unless_skipped(step, run(x, step), 0.0) if is_cross else run(x, step)
        return self._norm.add(x, residual)[0]

    def _norms_last(self, x: Tensor, step: ForwardStep) -> Tensor:
        x = self._norm(x)
        for run, norm, is_cross in self._blocks:
            after = norm.add(x, run(x, step))[0]
            x = unless_skipped(step, after, x) if is_cross else after
        return x


class TwoStacks(WithEncoder):
    def __init__(self, spec: BartSpec, weights: Weights, shard: Shard, first_position: int) -> None:
        super().__init__(spec, shard)
        shape, name = (spec.vocab_size, spec.hidden_size), "model.decoder.embed_tokens"
        self.embedding = Embedding.load(weights, name, shape, shard, spec.embedding_scale)
        self._encoder = Stack(spec, weights, shard, "encoder", first_position)
        self._decoder = Stack(spec, weights, shard, "decoder", first_position)
        self.cross_attentions = self._decoder.cross_attentions

    def linears(self) -> list[Linear]:
        return [*self._encoder.linears, *self._decoder.linears]

    def forward(self, step: ForwardStep) -> Tensor:
        x = self._decoder(step.embed(self.embedding), step)
        return x.index_select(0, step.inputs.last_tokens)


class Bart(TwoStacks):
    def __init__(self, spec: BartSpec, weights: Weights, shard: Shard) -> None:
        weights.tie("model.decoder.embed_tokens.weight", "model.shared.weight")
        weights.ignore("model.shared.weight")
        super().__init__(spec, weights, shard, _FIRST_POSITION)
        self._encoder_embedding, name = self.embedding, "model.encoder.embed_tokens"
        if weights.has(f"{name}.weight") or weights.has("encoder.embed_tokens.weight"):
            shape = (spec.vocab_size, spec.hidden_size)
            self._encoder_embedding = Embedding.load(
                weights, name, shape, shard, spec.embedding_scale
            )
        self._load_head(weights, "model.shared")
        self._logit_bias = None
        if weights.has("final_logits_bias"):
            self._logit_bias = weights.read("final_logits_bias", 1, spec.vocab_size)

    def encode(self, step: ForwardStep, inputs: EncoderInputs) -> Tensor:
        return self._encoder(self._encoder_embedding(step.inputs.token_ids, None), step)

    def logits(self, hidden: Tensor, adapt: Adapt, out: Tensor | None = None) -> Tensor:
        logits = super().logits(hidden, adapt, out)
        return logits if self._logit_bias is None else logits.add_(self._logit_bias)


FAMILIES = {"bart": Family(("BartForConditionalGeneration", "BartModel"), read_spec)}
