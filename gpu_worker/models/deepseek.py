"""DeepSeek V2, V3 and V3.2: multi-head latent attention (MLA), and MoE with shared experts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.experts import Experts, ExpertSizes, Moe
from gpu_worker.layers.latent_attention import IndexerShape, LatentAttention, LatentShape
from gpu_worker.layers.linear import Linear, RowParallel
from gpu_worker.layers.mlp import GatedMlp, Mlp
from gpu_worker.layers.norm import RmsNorm
from gpu_worker.layers.rope import read_rope, rope_key
from gpu_worker.layers.routers import GroupRouter, load_router_linear
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model, ModelSpec
from gpu_worker.models.decoder import Decoder, Layer
from gpu_worker.models.prediction import PredictionLayer
from octavo_api.v1.executor_pb2 import ModelConfig
from octavo_kernels.moe.tiles import GroupRule

_EMBEDDING = "model.embed_tokens"
_V2, _V3, _V32 = "deepseek_v2", "deepseek_v3", "deepseek_v32"
# These are transformers' defaults for keys that config.json omits.
_SHARED = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_V3_DEFAULTS = _SHARED | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_routed_experts": 256,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
_DEFAULTS: dict[str, Mapping[str, object]] = {
    _V2: _SHARED
    | {
        "vocab_size": 102400,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "moe_intermediate_size": 1407,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "n_shared_experts": 2,
        "n_routed_experts": 64,
    },
    _V3: _V3_DEFAULTS,
    _V32: _V3_DEFAULTS
    | {
        "max_position_embeddings": 163840,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
    },
}


class MoeShape(NamedTuple):
    """Describes DeepSeek's kind of MoE, which GLM-4-MoE has too."""

    experts: ExpertSizes
    num_shared_experts: int
    rule: GroupRule
    has_choice_bias: bool
    has_shared_bias: bool

    @staticmethod
    def read(config: Config, is_v2: bool) -> "MoeShape":
        keys = ("n_routed_experts", "hidden_size", "moe_intermediate_size")
        experts = ExpertSizes(*(config.get(key, int) for key in keys))
        return MoeShape(
            experts,
            config.get("n_shared_experts", int),
            read_group_rule(config, experts[0], is_v2),
            has_choice_bias=not is_v2,
            has_shared_bias=config.get("mlp_bias", bool, False),
        )

    def load(self, weights: Weights, shard: Shard, prefix: str) -> Moe:
        count, hidden, width = self.experts
        # This is read first because a quantised checkpoint refuses a module's unread tensors.
        bias = None
        if self.has_choice_bias:
            bias = weights.read_float32(f"{prefix}gate.e_score_correction_bias", count)
        gate = load_router_linear(weights, f"{prefix}gate", (count, hidden))
        routed = Experts.load(weights, f"{prefix}experts", self.experts, shard)
        sizes = (hidden, width * self.num_shared_experts)
        shared = GatedMlp.load(
            weights, f"{prefix}shared_experts.", sizes, shard, has_bias=self.has_shared_bias
        )
        return Moe(GroupRouter(gate, self.rule, bias), routed, shared)


@dataclass(frozen=True)
class DeepseekSpec(ModelSpec):
    """The checked config. Its `head_dim` is the width of a row in the MLA cache."""

    kv_factor = 1

    attention: LatentShape
    norm_eps: float
    has_mlp_bias: bool
    layer_has_experts: tuple[bool, ...]
    moe: MoeShape
    num_prediction_layers: int  # stored after the last layer, to predict further tokens

    @property
    def has_expandable_latents(self) -> bool:
        return self.attention.is_expandable

    def describe(self) -> ModelConfig:
        config = super().describe()
        config.head_size = self.attention.key_size
        config.indexer_head_size = self.head_dim - self.attention.key_size
        return config

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return Deepseek(self, weights, shard)


def read_spec(config: Config, family: str) -> DeepseekSpec:
    config = config.with_defaults(_DEFAULTS[family])
    config.require("hidden_act", "silu", "swish")
    attention, num_layers = _read_attention(config, family), config.get("num_hidden_layers", int)
    rope = read_rope(config, attention.rotary_dim)
    num_experts = config.get("n_routed_experts", int)
    for alias in ("num_experts", "num_local_experts"):
        config.require(alias, num_experts)
    if family != _V2:
        config.forbid("mlp_bias")
    return DeepseekSpec(
        vocab_size=config.get("vocab_size", int),
        hidden_size=attention.hidden_size,
        num_heads=attention.num_heads,
        head_dim=attention.row_size,
        mlp_size=config.get("intermediate_size", int),
        max_positions=rope.max_positions,
        is_tied=config.get("tie_word_embeddings", bool, False),
        layer_kv_heads=(1,) * num_layers,
        layer_windows=(0,) * num_layers,
        layer_ropes=(rope,) * num_layers,
        attention=attention,
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        has_mlp_bias=config.get("mlp_bias", bool, False),
        layer_has_experts=_layer_has_experts(config, family, num_layers),
        moe=MoeShape.read(config, is_v2=family == _V2),
        num_prediction_layers=_count(config, "num_nextn_predict_layers"),
    )


def _count(config: Config, key: str) -> int:
    return config.get(key, int) if config.values.get(key) else 0


def _read_attention(config: Config, family: str) -> LatentShape:
    num_heads = config.get("num_attention_heads", int)
    config.require("num_key_value_heads", num_heads)
    plain_dim, rotary_dim = config.get("qk_nope_head_dim", int), config.get("qk_rope_head_dim", int)
    if rotary_dim % 2:
        config.refuse("qk_rope_head_dim", "RoPE needs an even size")
    config.require("head_dim", rotary_dim)
    if family != _V3:
        config.require("rope_interleave", True)
    return LatentShape(
        hidden_size=config.get("hidden_size", int),
        num_heads=num_heads,
        query_rank=config.optional("q_lora_rank", int),
        latent_size=config.get("kv_lora_rank", int),
        plain_dim=plain_dim,
        rotary_dim=rotary_dim,
        value_dim=config.get("v_head_dim", int),
        has_bias=config.get("attention_bias", bool, False),
        is_interleaved=config.get("rope_interleave", bool, "rope_interleave" not in config.values),
        scale=(plain_dim + rotary_dim) ** -0.5 * _yarn_gain(config) ** 2,
        indexer=_read_indexer(config, rotary_dim) if family == _V32 else None,
    )


def _yarn_gain(config: Config) -> float:
    """Returns YaRN's factor for whole queries and keys. `Rope` has another for rotary parts."""
    rope = config.section(rope_key(config))
    if not rope.values.get("mscale_all_dim"):
        return 1.0
    growth = 0.1 * math.log(max(rope.get("factor", float), 1))
    return 1 + growth * rope.get("mscale_all_dim", float)


def _read_indexer(config: Config, rotary_dim: int) -> IndexerShape:
    if not config.values["q_lora_rank"]:
        config.refuse("q_lora_rank", "the indexer's queries come from that latent")
    if set(config.names("layer_types") or ()) - {"indexed_attention", "deepseek_sparse_attention"}:
        config.refuse("layer_types", "every layer must be indexed_attention")
    keys = ("index_n_heads", "index_head_dim", "index_topk")
    shape = IndexerShape(*(config.get(key, int) for key in keys))
    if shape.head_dim < rotary_dim:
        config.refuse("index_head_dim", "it must be at least qk_rope_head_dim")
    return shape


def _layer_has_experts(config: Config, family: str, num_layers: int) -> tuple[bool, ...]:
    config.require("moe_layer_freq", 1)
    kinds = config.names("mlp_layer_types")
    if kinds is None:
        return tuple(i >= _count(config, "first_k_dense_replace") for i in range(num_layers))
    if family != _V32:
        config.refuse("mlp_layer_types", "this model follows first_k_dense_replace")
    if len(kinds) != num_layers or set(kinds) - {"dense", "sparse"}:
        config.refuse("mlp_layer_types", f"expected {num_layers} of: dense, sparse")
    return tuple(kind == "sparse" for kind in kinds)


def read_group_rule(config: Config, num_experts: int, is_v2: bool) -> GroupRule:
    """Read how the router chooses, in DeepSeek V2's way or in V3's."""
    config.require("scoring_func", "softmax" if is_v2 else "sigmoid")
    methods = ("greedy", "group_limited_greedy") if is_v2 else ("noaux_tc",)
    num_groups = num_kept = 1
    if config.require("topk_method", *methods) != "greedy":
        num_groups, num_kept = config.get("n_group", int), config.get("topk_group", int)
    if num_experts % num_groups or (num_experts == num_groups and not is_v2):
        config.refuse("n_group", "it must divide n_routed_experts, and V3 needs two in a group")
    if num_kept > num_groups:
        config.refuse("topk_group", "it exceeds n_group")
    num_chosen = config.get("num_experts_per_tok", int)
    if num_chosen > num_experts // num_groups * num_kept:
        config.refuse("num_experts_per_tok", "a token has fewer experts to choose from")
    if is_v2:
        # DeepSeek's own code and transformers disagree on what it would mean.
        config.require("norm_topk_prob", False)
    is_normalized = config.get("norm_topk_prob", bool, False)
    scale = config.get("routed_scaling_factor", float, 1.0)
    return GroupRule(num_groups, num_kept, num_chosen, is_normalized, scale)


def _load_mlp(spec: DeepseekSpec, weights: Weights, shard: Shard, index: int) -> Mlp:
    prefix, sizes = f"model.layers.{index}.mlp.", (spec.hidden_size, spec.mlp_size)
    if spec.layer_has_experts[index]:
        return spec.moe.load(weights, shard, prefix)
    return GatedMlp.load(weights, prefix, sizes, shard, has_bias=spec.has_mlp_bias)


def _load_layer(
    spec: DeepseekSpec, weights: Weights, shard: Shard, index: int, own_index: int
) -> Layer:
    prefix, hidden, shape = f"model.layers.{index}.", spec.hidden_size, spec.attention
    attn, values = f"{prefix}self_attn.", shape.num_heads * shape.value_dim
    return Layer(
        attention_norm=RmsNorm(weights, f"{prefix}input_layernorm", hidden, spec.norm_eps),
        attention=LatentAttention(weights, attn, shape, shard, own_index),
        output=Linear.load(
            weights, attn, values, {"o_proj": hidden}, RowParallel(shard), has_bias=shape.has_bias
        ),
        mlp_norm=RmsNorm(weights, f"{prefix}post_attention_layernorm", hidden, spec.norm_eps),
        mlp=_load_mlp(spec, weights, shard, index),
    )


def load_prediction_layer(config: Config, weights: Weights, shard: Shard) -> PredictionLayer:
    """Load the layer after the last. V3.2's is loaded without its indexer, and sees every key."""
    spec = read_spec(config, config.get("model_type", str))
    index, attention = spec.num_layers, spec.attention._replace(indexer=None)
    has_experts = (*spec.layer_has_experts, True)
    spec = replace(
        spec, attention=attention, head_dim=attention.row_size, layer_has_experts=has_experts
    )
    layer = _load_layer(spec, weights, shard, index, 0)
    return PredictionLayer.load(spec, layer, weights, f"model.layers.{index}.", spec.norm_eps)


class Deepseek(Decoder):
    def __init__(self, spec: DeepseekSpec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        self._load_embedding(weights, _EMBEDDING)
        own = enumerate(shard.layers(spec.num_layers))
        self._layers = [_load_layer(spec, weights, shard, index, number) for number, index in own]
        if shard.is_last:
            self._norm = RmsNorm(weights, "model.norm", spec.hidden_size, spec.norm_eps)
            self._load_head(weights, _EMBEDDING)
        for index in range(spec.num_prediction_layers):
            weights.ignore(f"model.layers.{spec.num_layers + index}.")


FAMILIES = {
    family: Family((f"Deepseek{version}ForCausalLM",), partial(read_spec, family=family))
    for family, version in ((_V2, "V2"), (_V3, "V3"), (_V32, "V32"))
}
