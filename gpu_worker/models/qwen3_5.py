"""Qwen3.5 and Qwen3-Next, which mix gated delta nets with gated attention, dense or with MoE."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.experts import Experts, ExpertSizes, Moe
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel, cut_heads
from gpu_worker.layers.linear_attention import GatedDeltaNet, LinearStep
from gpu_worker.layers.mlp import GatedMlp, Mlp
from gpu_worker.layers.norm import RmsNorm
from gpu_worker.layers.rope import read_rope
from gpu_worker.layers.routers import SoftmaxRouter, load_router_linear
from gpu_worker.loading.attention_config import FULL, read_head_dim, read_layer_kv_heads
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model
from gpu_worker.models.decoder import Attention, Decoder, Layer
from gpu_worker.models.gemma import read_norm
from gpu_worker.models.hybrid import LINEAR, HybridSpec, read_linear_shape
from gpu_worker.models.mixtral import read_dense_layers, read_expert_counts
from gpu_worker.models.prediction import PredictionLayer
from gpu_worker.vision.mrope import interleaved_axes, without_mrope
from gpu_worker.vision.qwen import Qwen3Vision
from octavo_kernels.elementwise import sigmoid_gate
from octavo_kernels.runtime.tensors import HeadNorm

_DENSE, _MOE, _NEXT = "qwen3_5", "qwen3_5_moe", "qwen3_next"
# The language model has the second prefix in a checkpoint that comes with a vision encoder.
_TEXT_PREFIX, _NESTED_PREFIX = "model.", "model.language_model."
_MTP_PREFIX = "mtp."
_LINEAR_KEYS = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
)
# These are transformers' defaults for keys that config.json omits.
_SHARED = dict(zip(_LINEAR_KEYS, (16, 32, 128, 128), strict=True)) | {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_DEFAULTS = {
    _DENSE: _SHARED
    | {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    },
    _MOE: _SHARED | {"num_hidden_layers": 40, "num_experts_per_tok": 8},
    _NEXT: _SHARED
    | {
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts_per_tok": 10,
    },
}


class _MoeShape(NamedTuple):
    experts: ExpertSizes
    experts_per_token: int
    shared_size: int  # the shared expert's channels
    normalizes_shares: bool
    dense_layers: frozenset[int]


@dataclass(frozen=True)
class QwenHybridSpec(HybridSpec):
    moe: _MoeShape | None
    has_attention_bias: bool
    has_interleaved_inputs: bool  # as `GatedDeltaNet.load` explains
    prefix: str = _TEXT_PREFIX  # of every tensor but the head

    @property
    def conv_sections(self) -> tuple[int, ...]:
        return GatedDeltaNet.conv_sections(self.linear)

    def split_sizes(self) -> dict[str, int]:
        shared = {"shared expert's channels": self.moe.shared_size} if self.moe else {}
        return super().split_sizes() | shared

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        # transformers saves a text model under the names that it was loaded from.
        is_nested = weights.has(f"{_NESTED_PREFIX}norm.weight")
        spec = replace(self, prefix=_NESTED_PREFIX) if is_nested else self
        return QwenHybrid(spec, weights, shard)


def read_text_spec(config: Config, family: str) -> QwenHybridSpec:
    config = without_mrope(config).with_defaults(_DEFAULTS[family])
    config.require("hidden_act", "silu", "swish")
    config.require("attn_output_gate", True)
    config.require("per_layer_config", None, {})
    kinds, head_dim = _read_layer_kinds(config), read_head_dim(config)
    rope, num_attending = read_rope(config, head_dim, default_share=0.25), kinds.count(FULL)
    moe = None if family == _DENSE else _read_moe(config, family)
    is_sparse = moe and not moe.dense_layers
    return QwenHybridSpec(
        vocab_size=config.get("vocab_size", int),
        hidden_size=config.get("hidden_size", int),
        num_heads=config.get("num_attention_heads", int),
        head_dim=head_dim,
        mlp_size=config.get("moe_intermediate_size" if is_sparse else "intermediate_size", int),
        max_positions=rope.max_positions,
        is_tied=config.get("tie_word_embeddings", bool, False),
        layer_kv_heads=read_layer_kv_heads(config)[:num_attending],
        layer_windows=(0,) * num_attending,
        layer_ropes=(rope,) * num_attending,
        layer_kinds=kinds,
        linear=read_linear_shape(config, _LINEAR_KEYS, "linear_conv_kernel_dim"),
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        moe=moe,
        has_attention_bias=config.get("attention_bias", bool, False),
        has_interleaved_inputs=family == _NEXT,
    )


def read_spec(config: Config, family: str) -> QwenHybridSpec:
    """Read a config that has the language model's under `text_config`."""
    text = read_text_spec(config.section("text_config"), family)
    is_tied = text.is_tied or config.get("tie_word_embeddings", bool, False)
    rope = text.layer_ropes[0]
    assert rope
    axes = interleaved_axes(config.section("text_config"), [11, 11, 10], len(rope.frequencies))
    config = config.with_defaults({"image_token_id": 248056})
    vision = Qwen3Vision.read(config, text.vocab_size, text.hidden_size, axes, has_deepstack=False)
    return replace(text, prefix=_NESTED_PREFIX, is_tied=is_tied, vision=vision)


def _read_layer_kinds(config: Config) -> tuple[str, ...]:
    num_layers, kinds = config.get("num_hidden_layers", int), config.names("layer_types")
    if kinds is None:
        interval = config.get("full_attention_interval", int, 4)
        kinds = [LINEAR if (index + 1) % interval else FULL for index in range(num_layers)]
    if len(kinds) != num_layers or set(kinds) != {LINEAR, FULL}:
        config.refuse("layer_types", f"expected {num_layers} layers, a mix of {LINEAR} and {FULL}")
    return tuple(kinds)


def _read_moe(config: Config, family: str) -> _MoeShape:
    is_next = family == _NEXT
    count, k = read_expert_counts(config, 512 if is_next else 256)
    hidden, width = config.get("hidden_size", int), config.get("moe_intermediate_size", int)
    return _MoeShape(
        ExpertSizes(count, hidden, width),
        k,
        config.get("shared_expert_intermediate_size", int),
        normalizes_shares=not is_next or config.get("norm_topk_prob", bool, True),
        dense_layers=read_dense_layers(config) if is_next else frozenset(),
    )


class _GatedAttention:
    """Attention whose output is multiplied by the sigmoid of a gate, which `q_proj` also gives."""

    def __init__(
        self, spec: QwenHybridSpec, weights: Weights, shard: Shard, prefix: str, layer: int
    ) -> None:
        hidden, head_dim = spec.hidden_size, spec.head_dim
        kv = ColumnParallel(shard, head_dim).cut(hidden, spec.num_kv_heads * head_dim)
        # Each head's query is stored before its gate. Taking all the gates first leaves the
        # queries beside the keys and values.
        gated = cut_heads(shard, hidden, spec.num_heads, (head_dim, head_dim), order=(1, 0))
        cuts = {f"{prefix}q_proj": gated, f"{prefix}k_proj": kv, f"{prefix}v_proj": kv}
        self._input = Linear.load_cuts(weights, cuts, has_bias=spec.has_attention_bias)
        self._gate_width = gated.num_rows // 2
        query_norm, key_norm = (read_norm(weights, f"{prefix}{it}_norm", head_dim) for it in "qk")
        head_norm = HeadNorm(query_norm, key_norm, spec.norm_eps)
        self._attention = SelfAttention(layer, head_dim**-0.5, head_norm)

    def linears(self) -> list[Linear]:
        return [self._input]

    def write_kv(self, x: Tensor, step: ForwardStep) -> None:
        self._attention.write_kv(self._input(x, step.adapt_tokens)[:, self._gate_width :], step)

    def __call__(self, x: Tensor, step: ForwardStep) -> Tensor:
        projected, width = self._input(x, step.adapt_tokens), self._gate_width
        return sigmoid_gate(self._attention(projected[:, width:], step), projected[:, :width])


def _load_mlp(spec: QwenHybridSpec, weights: Weights, shard: Shard, index: int) -> Mlp:
    prefix, hidden, moe = f"{spec.prefix}layers.{index}.mlp.", spec.hidden_size, spec.moe
    if moe is None or index in moe.dense_layers:
        return GatedMlp.load(weights, prefix, (hidden, spec.mlp_size), shard)
    router = load_router_linear(weights, f"{prefix}gate", moe.experts[:2])
    return Moe(
        SoftmaxRouter(router, moe.experts_per_token, moe.normalizes_shares),
        Experts.load(weights, f"{prefix}experts", moe.experts, shard),
        GatedMlp.load(weights, f"{prefix}shared_expert.", (hidden, moe.shared_size), shard),
        load_router_linear(weights, f"{prefix}shared_expert_gate", (1, hidden)),
    )


def _load_layer(spec: QwenHybridSpec, weights: Weights, shard: Shard, index: int) -> Layer:
    prefix, hidden, layer = f"{spec.prefix}layers.{index}.", spec.hidden_size, spec.own_index(index)
    load_output = partial(Linear.load, weights, split=RowParallel(shard))
    attention: Attention
    if spec.layer_kinds[index] == LINEAR:
        name = f"{prefix}linear_attn."
        attention = GatedDeltaNet.load(
            weights,
            name,
            layer,
            hidden,
            spec.linear,
            shard,
            eps=spec.norm_eps,
            is_interleaved=spec.has_interleaved_inputs,
        )
        output = load_output(name, spec.linear.value_width, {"out_proj": hidden}, has_bias=False)
    else:
        name, width = f"{prefix}self_attn.", spec.num_heads * spec.head_dim
        attention = _GatedAttention(spec, weights, shard, name, layer)
        output = load_output(name, width, {"o_proj": hidden}, has_bias=spec.has_attention_bias)
    return Layer(
        attention_norm=RmsNorm(weights, f"{prefix}input_layernorm", hidden, spec.norm_eps, shift=1),
        attention=attention,
        output=output,
        mlp_norm=RmsNorm(
            weights, f"{prefix}post_attention_layernorm", hidden, spec.norm_eps, shift=1
        ),
        mlp=_load_mlp(spec, weights, shard, index),
    )


def load_prediction_layer(config: Config, weights: Weights, shard: Shard) -> PredictionLayer:
    """Load the layer for multi-token prediction, which always has full attention."""
    model_type = config.get("model_type", str)
    text = config.section("text_config") if model_type in (_DENSE, _MOE) else config
    spec = read_text_spec(text, model_type.removesuffix("_text"))
    spec = replace(spec, layer_kinds=(FULL,), prefix=_MTP_PREFIX)
    names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
    layer = _load_layer(spec, weights, shard, 0)
    return PredictionLayer.load(spec, layer, weights, _MTP_PREFIX, spec.norm_eps, names)


class QwenHybrid(Decoder):
    def __init__(self, spec: QwenHybridSpec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        self._load_embedding(weights, f"{spec.prefix}embed_tokens")
        self._layers = [_load_layer(spec, weights, shard, i) for i in range(spec.num_layers)]
        self._norm = RmsNorm(
            weights, f"{spec.prefix}norm", spec.hidden_size, spec.norm_eps, shift=1
        )
        self._load_head(weights, f"{spec.prefix}embed_tokens")
        weights.ignore(_MTP_PREFIX)
        if not spec.vision:
            weights.ignore("model.visual.")

    def forward(self, step: ForwardStep) -> Tensor:
        return super().forward(LinearStep.of(step))


FAMILIES = {
    _DENSE: Family(("Qwen3_5ForConditionalGeneration",), partial(read_spec, family=_DENSE)),
    _MOE: Family(("Qwen3_5MoeForConditionalGeneration",), partial(read_spec, family=_MOE)),
    f"{_DENSE}_text": Family(("Qwen3_5ForCausalLM",), partial(read_text_spec, family=_DENSE)),
    f"{_MOE}_text": Family(("Qwen3_5MoeForCausalLM",), partial(read_text_spec, family=_MOE)),
    _NEXT: Family(("Qwen3NextForCausalLM",), partial(read_text_spec, family=_NEXT)),
}
