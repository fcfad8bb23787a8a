"""Gemma 4: dense, with experts, or small with per-layer embeddings and shared KV."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.adaptable import Adapt
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.embedding import Embedding
from gpu_worker.layers.experts import Experts, ExpertSizes
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.layers.mlp import GatedMlp
from gpu_worker.layers.rope import read_ropes
from gpu_worker.layers.routers import SoftmaxRouter, load_router_linear
from gpu_worker.loading.attention_config import (
    FULL,
    SLIDING,
    read_head_dim,
    read_layer_kv_heads,
    read_layer_windows,
)
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import CacheSpec, Family, Model, ModelSpec
from gpu_worker.models.decoder import ProjectedAttention
from gpu_worker.vision.gemma import Gemma4Vision
from octavo_api.runtime.process import StartupError
from octavo_kernels.elementwise import add_rms_norm, sandwich_norm, soft_cap
from octavo_kernels.elementwise.activation_kinds import GEGLU
from octavo_kernels.runtime.tensors import HeadNorm

# These are transformers' defaults for keys that config.json omits.
_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}
_THETAS = {FULL: 1e6, SLIDING: 1e4}


@dataclass(frozen=True)
class Gemma4Spec(ModelSpec):
    """The `layer_` fields leave out the last layers if those share the KV of earlier ones."""

    layer_head_dims: tuple[int, ...]
    shared_caches: tuple[int, ...]  # for each of those last layers, the layer whose KV it reads
    shared_mlp_size: int  # the width of their MLPs
    uses_keys_as_values: bool  # in the layers of full attention
    has_attention_bias: bool
    norm_eps: float
    logit_cap: float  # 0 for none
    expert_sizes: ExpertSizes | None
    experts_per_token: int
    per_layer_size: int  # of each layer's own embedding of a token, or 0
    prefix: str = "model."  # of every tensor but the head

    @property
    def num_layers(self) -> int:
        return len(self.layer_windows) + len(self.shared_caches)

    @property
    def layer_caches(self) -> tuple[CacheSpec, ...]:
        columns = (self.layer_windows, self.layer_kv_heads, self.layer_head_dims)
        return tuple(CacheSpec(*layer) for layer in zip(*columns, strict=True))

    def check_split(self, shard: Shard) -> None:
        super().check_split(shard)
        if shard.pp > 1 and (self.shared_caches or self.per_layer_size):
            raise StartupError("--pp cannot split a Gemma 4 with shared KV or per-layer embeddings")

    def share_of(self, shard: Shard) -> Self:
        own = tuple(self.layer_head_dims[i] for i in shard.layers(len(self.layer_head_dims)))
        return replace(super().share_of(shard), layer_head_dims=own)

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return Gemma4(self, weights, shard)


def _read_multimodal(config: Config) -> Gemma4Spec:
    text = config.section("text_config")
    own, vision = _read_text(text), None
    if config.values.get("vision_config") is not None:
        is_bidirectional = text.values.get("use_bidirectional_attention") == "vision"
        vision = Gemma4Vision.read(config, own.vocab_size, own.hidden_size, is_bidirectional)
    is_tied = config.get("tie_word_embeddings", bool, True)
    return replace(own, prefix="model.language_model.", is_tied=is_tied, vision=vision)


def _read_text(config: Config) -> Gemma4Spec:
    config = config.with_defaults(_DEFAULTS)
    config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new", "gelu_fast")
    config.require("use_bidirectional_attention", None, "vision")
    hidden_size, mlp_size = config.get("hidden_size", int), config.get("intermediate_size", int)
    windows = _read_windows(config)
    kv_heads, head_dims = _read_heads(config, windows)
    shared_caches = _read_shared_caches(config, list(zip(windows, head_dims, strict=True)))
    ropes = {size: read_ropes(config, size, _THETAS) for size in set(head_dims)}
    own = range(len(windows) - len(shared_caches))
    expert_sizes, experts_per_token = _read_experts(config, hidden_size)
    if per_layer_size := _read_count(config, "hidden_size_per_layer_input"):
        config.require("vocab_size_per_layer_input", config.get("vocab_size", int))
        # An image's tokens take the per-layer embeddings of padding, and a step gives them id 0.
        config.require("pad_token_id", 0)
    return Gemma4Spec(
        vocab_size=config.get("vocab_size", int),
        hidden_size=hidden_size,
        num_heads=config.get("num_attention_heads", int),
        head_dim=read_head_dim(config),
        mlp_size=mlp_size,
        max_positions=config.get("max_position_embeddings", int),
        is_tied=config.get("tie_word_embeddings", bool, True),
        layer_kv_heads=kv_heads[: len(own)],
        layer_windows=windows[: len(own)],
        layer_ropes=tuple(ropes[head_dims[i]][SLIDING if windows[i] else FULL] for i in own),
        layer_head_dims=head_dims[: len(own)],
        shared_caches=shared_caches,
        shared_mlp_size=mlp_size * (2 if config.get("use_double_wide_mlp", bool, False) else 1),
        uses_keys_as_values=config.get("attention_k_eq_v", bool, False),
        has_attention_bias=config.get("attention_bias", bool, False),
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        logit_cap=config.optional("final_logit_softcapping", float) or 0.0,
        expert_sizes=expert_sizes,
        experts_per_token=experts_per_token,
        per_layer_size=per_layer_size,
    )


def _read_count(config: Config, key: str) -> int:
    """Read a number that may be 0 or absent."""
    return config.get(key, int) if config.values.get(key) else 0


def _read_windows(config: Config) -> tuple[int, ...]:
    window, count = config.get("sliding_window", int), config.get("num_hidden_layers", int)
    usual = tuple(window if (index + 1) % 6 else 0 for index in range(count))
    # transformers gives the last layer full attention, whatever the config says.
    return (*(read_layer_windows(config, window) or usual)[:-1], 0)


def _read_heads(
    config: Config, windows: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return each layer's number of KV heads, and each layer's head size."""
    if "per_layer_config" not in config.values:
        # The published files have two keys for the layers of full attention instead.
        full = {"head_dim": config.get("global_head_dim", int)}
        count = config.optional("num_global_key_value_heads", int)
        if count and config.get("attention_k_eq_v", bool, False):
            full["num_key_value_heads"] = count
        by_layer = {str(index): full for index, window in enumerate(windows) if not window}
        config = config.with_values({"per_layer_config": by_layer})
    kv_heads = read_layer_kv_heads(config, other_keys=["head_dim"])
    layers, head_dims = config.section("per_layer_config"), [read_head_dim(config)] * len(windows)
    for key in layers.values:
        head_dims[int(key)] = read_head_dim(layers.section(key).with_defaults(config.values))
    return kv_heads, tuple(head_dims)


def _read_shared_caches(config: Config, kinds: list[tuple[int, int]]) -> tuple[int, ...]:
    """A layer that shares KV reads that of the last layer of its own kind that has any."""
    num_own = max(len(kinds) - _read_count(config, "num_kv_shared_layers"), 0)
    last_of_kind = {kind: index for index, kind in enumerate(kinds[:num_own])}
    if not last_of_kind.keys() >= set(kinds):
        config.refuse("num_kv_shared_layers", "some kind of layer would have no KV to share")
    return tuple(last_of_kind[kind] for kind in kinds[num_own:])


def _read_experts(config: Config, hidden_size: int) -> tuple[ExpertSizes | None, int]:
    if not config.get("enable_moe_block", bool, False):
        return None, 0
    count, k = config.get("num_experts", int), config.get("top_k_experts", int)
    if k > count:
        config.refuse("top_k_experts", f"there are only {count} experts")
    return ExpertSizes(count, hidden_size, config.get("moe_intermediate_size", int)), k


class _Mixture(NamedTuple):
    """The experts, which run beside a layer's dense MLP."""

    router: SoftmaxRouter
    experts: Experts
    norms: Tensor  # [2, hidden], for the outputs of the dense MLP and of the experts


class _OwnEmbedding(NamedTuple):
    """A small gated block, through which a layer reads its own embedding of each token."""

    gate: Linear
    projection: Linear
    norm: Tensor

    def __call__(self, x: Tensor, embeddings: Tensor, adapt: Adapt) -> Tensor:
        gates = F.gelu(self.gate(x, adapt), approximate="tanh")
        return self.projection(gates.mul_(embeddings), adapt)


class _Layer(NamedTuple):
    attention: ProjectedAttention
    output: Linear
    output_norm: Tensor
    mlp_norms: Tensor  # for the inputs of the dense MLP and, with experts, the router and experts
    mlp: GatedMlp
    mixture: _Mixture | None
    down_norm: Tensor
    own_embedding: _OwnEmbedding | None
    scale: float  # of the hidden states that leave the layer

    def linears(self) -> list[Linear]:
        parts = [*self.attention.linears(), self.output, *self.mlp.linears()]
        if self.mixture:
            parts += [self.mixture.router.linear, *self.mixture.experts.linears()]
        if self.own_embedding:
            parts += [self.own_embedding.gate, self.own_embedding.projection]
        return parts


def _load_attention(
    spec: Gemma4Spec, weights: Weights, shard: Shard, index: int
) -> tuple[ProjectedAttention, Linear]:
    """Return the attention and its output projection."""
    name, num_caches = f"{spec.prefix}layers.{index}.self_attn.", len(spec.layer_windows)
    source = index if index < num_caches else spec.shared_caches[index - num_caches]
    window, num_kv_heads, head_dim, _ = spec.layer_caches[source]
    parts = "qk" if spec.uses_keys_as_values and not window else "qkv"
    key_norm = query_norm = weights.read(f"{name}q_norm.weight", head_dim)
    if source == index:
        key_norm = weights.read(f"{name}k_norm.weight", head_dim)
    else:
        parts = "q"
        weights.ignore(f"{name}k_", f"{name}v_")
    q_size, kv_size = spec.num_heads * head_dim, num_kv_heads * head_dim
    widths = {f"{part}_proj": q_size if part == "q" else kv_size for part in parts}
    projection = partial(Linear.load, weights, name, has_bias=spec.has_attention_bias)
    attention = SelfAttention(
        shard.layers(num_caches).index(source),
        1.0,
        HeadNorm(query_norm, key_norm, spec.norm_eps),
        parts=parts,
        norms_values=True,
    )
    qkv = projection(spec.hidden_size, widths, ColumnParallel(shard, head_dim))
    output = projection(q_size, {"o_proj": spec.hidden_size}, RowParallel(shard))
    return ProjectedAttention(qkv, attention), output


def _load_layer(spec: Gemma4Spec, weights: Weights, shard: Shard, index: int) -> _Layer:
    prefix, hidden = f"{spec.prefix}layers.{index}.", spec.hidden_size

    def norm(name: str) -> Tensor:
        return weights.read(f"{prefix}{name}.weight", hidden).float()

    attention, output = _load_attention(spec, weights, shard, index)
    mlp_size = spec.mlp_size if index < len(spec.layer_windows) else spec.shared_mlp_size
    mlp = GatedMlp.load(weights, f"{prefix}mlp.", (hidden, mlp_size), shard, is_gelu=True)
    mlp_norms, mixture, own_embedding = [norm("pre_feedforward_layernorm")], None, None
    if sizes := spec.expert_sizes:
        router_norm = weights.read(f"{prefix}router.scale", hidden).float() * hidden**-0.5
        mlp_norms += [router_norm, norm("pre_feedforward_layernorm_2")]
        gate = load_router_linear(weights, f"{prefix}router.proj", sizes[:2])
        scales = weights.read(f"{prefix}router.per_expert_scale", sizes.num_experts)
        mixture = _Mixture(
            SoftmaxRouter(gate, spec.experts_per_token, expert_scales=scales),
            Experts.load(weights, f"{prefix}experts", sizes, shard, activation=GEGLU),
            torch.stack([norm(f"post_feedforward_layernorm_{n}") for n in (1, 2)]),
        )
    if size := spec.per_layer_size:
        own_embedding = _OwnEmbedding(
            Linear.load(weights, prefix, hidden, {"per_layer_input_gate": size}, has_bias=False),
            Linear.load(weights, prefix, size, {"per_layer_projection": hidden}, has_bias=False),
            norm("post_per_layer_input_norm"),
        )
    return _Layer(
        attention,
        output,
        norm("post_attention_layernorm"),
        torch.stack(mlp_norms),
        mlp,
        mixture,
        norm("post_feedforward_layernorm"),
        own_embedding,
        float(weights.read(f"{prefix}layer_scalar", 1)),
    )


class _PerLayerEmbeddings:
    """Gives each layer a small embedding of each token, from its id and its main embedding."""

    def __init__(self, spec: Gemma4Spec, weights: Weights, shard: Shard) -> None:
        prefix, size = spec.prefix, spec.per_layer_size
        width = spec.num_layers * size
        name, parts = f"{prefix}embed_tokens_per_layer", {"per_layer_model_projection": width}
        self._table = Embedding.load(
            weights, name, (spec.vocab_size, width), shard, size**0.5, spec.num_spare_ids
        )
        self.projection = Linear.load(weights, prefix, spec.hidden_size, parts, has_bias=False)
        self._norm = weights.read(f"{prefix}per_layer_projection_norm.weight", size)
        # Dividing a norm's input by the root of a number is the same as multiplying its epsilon.
        self._eps = spec.norm_eps * spec.hidden_size

    def __call__(self, x: Tensor, step: ForwardStep) -> Tensor:
        """Return [layers, tokens, size]."""
        size = len(self._norm)
        projected = self.projection(x, step.adapt_tokens).view(-1, size)
        y = add_rms_norm(projected, None, self._norm, self._eps)[0]
        y += self._table(step.inputs.token_ids, None).view(-1, size)
        return y.mul_(0.5**0.5).view(len(x), -1, size).transpose(0, 1)


class Gemma4(Model):
    def __init__(self, spec: Gemma4Spec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        prefix, hidden, own = spec.prefix, spec.hidden_size, shard.layers(spec.num_layers)
        self._eps = spec.norm_eps
        self._logit_cap = spec.logit_cap
        weights.ignore("model.audio_tower.", "model.embed_audio.")
        self._load_embedding(weights, f"{prefix}embed_tokens", scale=hidden**0.5)
        self._per_layer = _PerLayerEmbeddings(spec, weights, shard) if spec.per_layer_size else None
        self._layers = [_load_layer(spec, weights, shard, index) for index in own]
        # The kernel that ends a layer also applies the norm that follows, whichever that is.
        names = [f"layers.{index}.input_layernorm" for index in range(spec.num_layers)] + ["norm"]
        self._first_norm, *self._next_norms = (
            weights.read(f"{prefix}{name}.weight", hidden).float()[None]
            for name in names[own.start : own.stop + 1]
        )
        if shard.is_last:
            self._load_head(weights, f"{prefix}embed_tokens")

    def linears(self) -> list[Linear]:
        first = [self._per_layer.projection] if self._per_layer else []
        return first + [linear for layer in self._layers for linear in layer.linears()]

    def forward(self, step: ForwardStep) -> Tensor:
        eps, adapt = self._eps, step.adapt_tokens
        residual = step.embed(self.embedding) if step.stage_input is None else step.stage_input
        embeddings = self._per_layer(residual, step) if self._per_layer else None
        x = add_rms_norm(residual, None, self._first_norm[0], eps)[0]
        for index, (layer, next_norm) in enumerate(
            zip(self._layers, self._next_norms, strict=True)
        ):
            x = layer.attention(x, step)
            if by_row := self.shard.is_last and layer is self._layers[-1]:
                # The other tokens' KV is written, and nobody needs their logits.
                last, adapt = step.inputs.last_tokens, step.adapt_rows
                x, residual = x.index_select(0, last), residual.index_select(0, last)
                embeddings = None if embeddings is None else embeddings.index_select(1, last)
            x = layer.output(x, adapt)
            inputs = sandwich_norm(x, layer.output_norm, residual, 1.0, layer.mlp_norms, eps)
            x, norm, branch = layer.mlp(inputs[0], step, by_row), layer.down_norm, None
            if mixture := layer.mixture:
                choice = mixture.router(inputs[1], adapt)
                branch = (mixture.experts(inputs[2], choice, step, by_row), mixture.norms)
            if layer.own_embedding and embeddings is not None:
                sandwich_norm(x, norm, residual, 1.0, next_norm, eps, branch)
                x = layer.own_embedding(residual, embeddings[index], adapt)
                norm, branch = layer.own_embedding.norm, None
            x = sandwich_norm(x, norm, residual, layer.scale, next_norm, eps, branch)[0]
        return x if self.shard.is_last else residual

    def logits(self, hidden: Tensor, adapt: Adapt, out: Tensor | None = None) -> Tensor:
        logits = super().logits(hidden, adapt, out)
        return soft_cap(logits, self._logit_cap) if self._logit_cap else logits


FAMILIES = {
    "gemma4": Family(("Gemma4ForConditionalGeneration",), _read_multimodal, overflows_float16=True),
    "gemma4_text": Family(("Gemma4ForCausalLM",), _read_text, overflows_float16=True),
}
