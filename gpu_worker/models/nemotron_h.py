"""Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention, an MLP or MoE."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.experts import Experts, ExpertSizes, Moe
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.layers.linear_attention import LinearStep, Mamba2
from gpu_worker.layers.mlp import Mlp
from gpu_worker.layers.routers import GroupRouter, load_router_linear
from gpu_worker.loading.attention_config import FULL, read_layer_kv_heads
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model
from gpu_worker.models.decoder import Attention, ProjectedAttention
from gpu_worker.models.deepseek import read_group_rule
from gpu_worker.models.hybrid import LINEAR, HybridSpec, read_linear_shape
from octavo_kernels.elementwise import activate, add_rms_norm
from octavo_kernels.elementwise.activation_kinds import RELU2
from octavo_kernels.moe.tiles import GroupRule

_MLP, _MOE = "mlp", "moe"
# Configs spell each kind of layer as a letter of a pattern, or by one of its names.
_LETTERS = {"M": LINEAR, "*": FULL, "-": _MLP, "E": _MOE}
_NAMES = {"mamba": LINEAR, "attention": FULL} | {kind: kind for kind in _LETTERS.values()}
_LINEAR_KEYS = ("n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim")
# transformers prefers these older keys where a config has them.
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
# These are transformers' defaults for keys that config.json omits.
_DEFAULTS = dict(zip(_LINEAR_KEYS, (8, 128, 128, 64), strict=True)) | {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
}


class _MoeShape(NamedTuple):
    experts: ExpertSizes  # whose hidden size is the latent one, if there is one
    rule: GroupRule
    shared_size: int  # the shared expert's channels
    has_latents: bool


@dataclass(frozen=True)
class NemotronHSpec(HybridSpec):
    moe: _MoeShape | None
    has_mamba_bias: bool
    has_conv_bias: bool
    has_mlp_bias: bool
    time_step_limit: tuple[float, float]

    @property
    def conv_sections(self) -> tuple[int, ...]:
        return Mamba2.conv_sections(self.linear)

    def split_sizes(self) -> dict[str, int]:
        shared = {"shared expert's channels": self.moe.shared_size} if self.moe else {}
        return super().split_sizes() | shared

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return NemotronH(self, weights, shard)


def read_spec(config: Config) -> NemotronHSpec:
    kinds = _read_layer_kinds(config)
    renamed = {new: config.values[old] for old, new in _OLDER_KEYS.items() if old in config.values}
    config = config.with_defaults(_DEFAULTS).with_values(
        renamed | {"num_hidden_layers": len(kinds)}
    )
    config.require("mamba_hidden_act", "silu", "swish")
    config.require("mlp_hidden_act", "relu2")
    config.forbid("attention_bias", "sliding_window", "per_layer_config")
    num_attending = kinds.count(FULL)
    return NemotronHSpec(
        vocab_size=config.get("vocab_size", int),
        hidden_size=config.get("hidden_size", int),
        num_heads=config.get("num_attention_heads", int),
        head_dim=config.get("head_dim", int),
        mlp_size=config.get("intermediate_size" if _MLP in kinds else "moe_intermediate_size", int),
        max_positions=config.get("max_position_embeddings", int),
        is_tied=config.get("tie_word_embeddings", bool, False),
        layer_kv_heads=read_layer_kv_heads(config)[:num_attending],
        layer_windows=(0,) * num_attending,
        # Attention has no RoPE, since the Mamba-2 layers tell it the tokens' order.
        layer_ropes=(None,) * num_attending,
        layer_kinds=kinds,
        linear=read_linear_shape(config, _LINEAR_KEYS, "conv_kernel"),
        norm_eps=config.get("layer_norm_epsilon", float, 1e-5),
        moe=_read_moe(config) if _MOE in kinds else None,
        has_mamba_bias=config.get("use_bias", bool, False),
        has_conv_bias=config.get("use_conv_bias", bool, True),
        has_mlp_bias=config.get("mlp_bias", bool, False),
        time_step_limit=_read_time_step_limit(config),
    )


def _read_layer_kinds(config: Config) -> tuple[str, ...]:
    key = next((it for it in ("layers_block_type", "layer_types") if config.values.get(it)), None)
    if key:
        spellings, given = _NAMES, config.names(key) or []
    else:
        key = "hybrid_override_pattern"
        spellings, given = _LETTERS, list(config.get(key, str))
    if not set(given) <= spellings.keys():
        config.refuse(key, f"supported: {', '.join(spellings)}")
    kinds = tuple(spellings[it] for it in given)
    if LINEAR not in kinds or FULL not in kinds:
        config.refuse(key, "the model must have both Mamba-2 and attention")
    return kinds


def _read_time_step_limit(config: Config) -> tuple[float, float]:
    given = config.values.get("time_step_limit") or [0, inf]
    # JSON has no infinity, so transformers writes an object for it.
    is_list, infinity = isinstance(given, list), {"__float__": "Infinity"}
    limits = [inf if it == infinity else it for it in given] if is_list else []
    if len(limits) != 2 or not all(type(it) in (int, float) for it in limits):
        config.refuse("time_step_limit", "expected two numbers")
    return float(limits[0]), float(limits[1])


def _read_moe(config: Config) -> _MoeShape:
    count, latent_size = (
        config.get("n_routed_experts", int),
        config.optional("moe_latent_size", int),
    )
    config.require("num_local_experts", count)
    hidden, width = config.get("hidden_size", int), config.get("moe_intermediate_size", int)
    return _MoeShape(
        ExpertSizes(count, latent_size or hidden, width),
        read_group_rule(config, count, is_v2=False),
        config.get("moe_shared_expert_intermediate_size", int),
        has_latents=latent_size is not None,
    )


class _SquaredReluMlp:
    def __init__(
        self, spec: NemotronHSpec, weights: Weights, shard: Shard, prefix: str, width: int
    ) -> None:
        hidden, has_bias = spec.hidden_size, spec.has_mlp_bias
        self._up = Linear.load(
            weights, prefix, hidden, {"up_proj": width}, ColumnParallel(shard), has_bias=has_bias
        )
        self._down = Linear.load(
            weights, prefix, width, {"down_proj": hidden}, RowParallel(shard), has_bias=has_bias
        )

    def linears(self) -> list[Linear]:
        return [self._up, self._down]

    def __call__(self, x: Tensor, step: ForwardStep, by_row: bool) -> Tensor:
        adapt = step.adapt_rows if by_row else step.adapt_tokens
        return self._down(activate(self._up(x, adapt), RELU2), adapt)


class _LatentMoe(NamedTuple):
    """MoE whose routed experts work on a narrower projection of the hidden states."""

    router: GroupRouter
    narrow: Linear
    experts: Experts
    widen: Linear
    shared: Mlp

    def linears(self) -> list[Linear]:
        routed = (self.router.linear, self.narrow, *self.experts.linears(), self.widen)
        return [*routed, *self.shared.linears()]

    def __call__(self, x: Tensor, step: ForwardStep, by_row: bool) -> Tensor:
        adapt = step.adapt_rows if by_row else step.adapt_tokens
        latents = self.experts(self.narrow(x, adapt), self.router(x, adapt), step, by_row)
        return self.widen(latents, adapt).add_(self.shared(x, step, by_row))


def _load_moe(spec: NemotronHSpec, weights: Weights, shard: Shard, prefix: str) -> Mlp:
    assert spec.moe
    sizes, hidden = spec.moe.experts, spec.hidden_size
    # This is read first because a quantised checkpoint refuses a module's unread tensors.
    bias = weights.read_float32(f"{prefix}gate.e_score_correction_bias", sizes.num_experts)
    gate = load_router_linear(weights, f"{prefix}gate", (sizes.num_experts, hidden))
    router = GroupRouter(gate, spec.moe.rule, bias)

    def project(name: str, num_inputs: int, num_outputs: int) -> Linear | None:
        if not (spec.moe and spec.moe.has_latents):
            return None
        parts = {f"{name}_latent_proj": num_outputs}
        return Linear.load(weights, prefix, num_inputs, parts, has_bias=spec.has_mlp_bias)

    # Weight streaming needs the matrices to be loaded in the order that they are used.
    narrow = project("fc1", hidden, sizes.hidden_size)
    experts = Experts.load(weights, f"{prefix}experts", sizes, shard, activation=RELU2)
    widen = project("fc2", sizes.hidden_size, hidden)
    shared = _SquaredReluMlp(spec, weights, shard, f"{prefix}shared_experts.", spec.moe.shared_size)
    if narrow and widen:
        return _LatentMoe(router, narrow, experts, widen, shared)
    return Moe(router, experts, shared)


class _Mixer(NamedTuple):
    """A block that lets tokens see those before them."""

    attention: Attention
    output: Linear

    def linears(self) -> list[Linear]:
        return [*self.attention.linears(), self.output]


def _load_block(
    spec: NemotronHSpec, weights: Weights, shard: Shard, prefix: str, index: int
) -> _Mixer | Mlp:
    kind, hidden, layer = spec.layer_kinds[index], spec.hidden_size, spec.own_index(index)
    if kind == _MLP:
        return _SquaredReluMlp(spec, weights, shard, prefix, spec.mlp_size)
    if kind == _MOE:
        return _load_moe(spec, weights, shard, prefix)
    attention: Attention
    if kind == LINEAR:
        name, width, has_bias = "out_proj", spec.linear.value_width, spec.has_mamba_bias
        attention = Mamba2.load(
            weights,
            prefix,
            layer,
            hidden,
            spec.linear,
            shard,
            eps=spec.norm_eps,
            has_bias=has_bias,
            has_conv_bias=spec.has_conv_bias,
            time_step_limit=spec.time_step_limit,
        )
    else:
        name, width, has_bias = "o_proj", spec.num_heads * spec.head_dim, False
        kv_size, by_heads = spec.num_kv_heads * spec.head_dim, ColumnParallel(shard, spec.head_dim)
        qkv = {"q_proj": width, "k_proj": kv_size, "v_proj": kv_size}
        attention = ProjectedAttention(
            Linear.load(weights, prefix, hidden, qkv, by_heads, has_bias=False),
            SelfAttention(layer, spec.head_dim**-0.5),
        )
    split = RowParallel(shard)
    output = Linear.load(weights, prefix, width, {name: hidden}, split, has_bias=has_bias)
    return _Mixer(attention, output)


class NemotronH(Model):
    def __init__(self, spec: NemotronHSpec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        # The published files have "backbone.", which transformers renames as it loads them.
        root = "model." if weights.has("model.norm_f.weight") else "backbone."
        self._eps = spec.norm_eps
        self._load_embedding(weights, f"{root}embeddings")
        layers = [f"{root}layers.{index}." for index in range(spec.num_layers)]
        self._norms = [weights.read(f"{it}norm.weight", spec.hidden_size) for it in layers]
        self._blocks = [
            _load_block(spec, weights, shard, f"{it}mixer.", index)
            for index, it in enumerate(layers)
        ]
        self._last_mixer = [it for it in self._blocks if isinstance(it, _Mixer)][-1]
        self._norm = weights.read(f"{root}norm_f.weight", spec.hidden_size)
        self._load_head(weights, f"{root}embeddings")
        # These are the layers for multi-token prediction.
        weights.ignore("mtp.")

    def linears(self) -> list[Linear]:
        return [part for block in self._blocks for part in block.linears()]

    def forward(self, step: ForwardStep) -> Tensor:
        step, last_tokens = LinearStep.of(step), step.inputs.last_tokens
        x, residual, by_row = step.embed(self.embedding), None, False
        for norm, block in zip(self._norms, self._blocks, strict=True):
            x, residual = add_rms_norm(x, residual, norm, self._eps)
            if not isinstance(block, _Mixer):
                x = block(x, step, by_row)
                continue
            x = block.attention(x, step)
            if by_row := block is self._last_mixer:
                # The other tokens are in the state or the cache, and nobody needs their logits.
                x, residual = x.index_select(0, last_tokens), residual.index_select(0, last_tokens)
            x = block.output(x, step.adapt_rows if by_row else step.adapt_tokens)
        return add_rms_norm(x, residual, self._norm, self._eps)[0]


FAMILIES = {"nemotron_h": Family(("NemotronHForCausalLM",), read_spec)}
