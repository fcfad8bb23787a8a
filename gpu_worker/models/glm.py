"""GLM-4: a Llama that rotates half of each head, in interleaved pairs, and fuses gate and up.

Model type glm4 also normalises the outputs of attention and of the MLP. GLM-4-MoE runs through
transformers' module, which leaves out its layer for multi-token prediction, so that is here too.
"""

from dataclasses import dataclass, replace
from functools import partial

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.mlp import GatedMlp, Mlp
from gpu_worker.layers.rope import read_rope
from gpu_worker.loading.attention_config import read_head_dim
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family
from gpu_worker.models.deepseek import MoeShape
from gpu_worker.models.llama import LlamaSpec, load_layer, read_plain_spec
from gpu_worker.models.prediction import PredictionLayer

# These are transformers' defaults for keys that config.json omits.
_DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 13696,
    "num_hidden_layers": 40,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1.5625e-7,
    "attention_bias": True,
}
_MOE_DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "n_routed_experts": 128,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
}


@dataclass(frozen=True)
class GlmSpec(LlamaSpec):
    def load_mlp(self, weights: Weights, shard: Shard, index: int) -> Mlp:
        prefix, sizes = f"{self.prefix}layers.{index}.mlp.", (self.hidden_size, self.mlp_size)
        return GatedMlp.load(weights, prefix, sizes, shard, is_fused=True)


def read_spec(config: Config, has_output_norms: bool) -> GlmSpec:
    config = config.with_defaults(_DEFAULTS)
    rope = read_rope(config, read_head_dim(config), default_share=0.5, is_interleaved=True)
    return replace(
        GlmSpec(**vars(read_plain_spec(config, rope))),
        has_qkv_bias=config.get("attention_bias", bool, False),
        has_output_norms=has_output_norms,
    )


@dataclass(frozen=True)
class _MoeSpec(LlamaSpec):
    moe: MoeShape

    def load_mlp(self, weights: Weights, shard: Shard, index: int) -> Mlp:
        return self.moe.load(weights, shard, f"{self.prefix}layers.{index}.mlp.")


def load_prediction_layer(config: Config, weights: Weights, shard: Shard) -> PredictionLayer:
    """Load the layer after GLM-4-MoE's last. Its RoPE does not interleave, as GLM-4's does."""
    config = config.with_defaults(_MOE_DEFAULTS)
    index = config.get("num_hidden_layers", int)
    config = config.with_values({"num_hidden_layers": index + 1})
    rope = read_rope(config, read_head_dim(config), default_share=0.5)
    spec = replace(
        _MoeSpec(**vars(read_plain_spec(config, rope)), moe=MoeShape.read(config, is_v2=False)),
        has_qkv_bias=config.get("attention_bias", bool, False),
        has_head_norm=config.get("use_qk_norm", bool, False),
    )
    layer = load_layer(spec, weights, shard, index, 0)
    return PredictionLayer.load(spec, layer, weights, f"model.layers.{index}.", spec.norm_eps)


FAMILIES = {
    "glm": Family(("GlmForCausalLM",), partial(read_spec, has_output_norms=False)),
    "glm4": Family(
        ("Glm4ForCausalLM",), partial(read_spec, has_output_norms=True), overflows_float16=True
    ),
}
