"""gpt-oss: Llama with learned attention sinks, alternating windows and biased experts."""

from dataclasses import dataclass, replace

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.experts import Experts, ExpertSizes, Moe
from gpu_worker.layers.mlp import Mlp
from gpu_worker.layers.rope import read_rope, rope_key
from gpu_worker.layers.routers import SoftmaxRouter, load_router_linear
from gpu_worker.loading.attention_config import read_head_dim, read_layer_windows
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family
from gpu_worker.models.llama import LlamaSpec, read_plain_spec
from gpu_worker.models.mixtral import read_expert_counts
from octavo_kernels.elementwise.activation_kinds import Activation

# These are transformers' defaults for keys that config.json omits.
_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "num_experts_per_tok": 4,
}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


@dataclass(frozen=True)
class GptOssSpec(LlamaSpec):
    num_experts: int
    experts_per_token: int
    activation: Activation

    def load_mlp(self, weights: Weights, shard: Shard, index: int) -> Mlp:
        name = f"{self.prefix}layers.{index}.mlp"
        sizes = ExpertSizes(self.num_experts, self.hidden_size, self.mlp_size)
        router = load_router_linear(weights, f"{name}.router", sizes[:2], has_bias=True)
        experts = Experts.load(
            weights,
            f"{name}.experts",
            sizes,
            shard,
            activation=self.activation,
            has_bias=True,
            is_transposed=True,
        )
        return Moe(SoftmaxRouter(router, self.experts_per_token), experts)


def _read_spec(config: Config) -> GptOssSpec:
    config = config.with_defaults(_DEFAULTS)
    if not config.values.get(rope_key(config)):
        config = Config({**config.values, "rope_parameters": _DEFAULT_ROPE})
    plain = read_plain_spec(config, read_rope(config, read_head_dim(config)))
    window = config.optional("sliding_window", int) or 0
    alternating = tuple(0 if layer % 2 else window for layer in range(plain.num_layers))
    has_bias = config.get("attention_bias", bool, True)
    attention = replace(
        plain,
        layer_windows=read_layer_windows(config, window) or alternating,
        has_qkv_bias=has_bias,
        has_output_bias=has_bias,
        has_sinks=True,
    )
    num_experts, experts_per_token = read_expert_counts(config, 128)
    slope, limit = config.get("swiglu_alpha", float, 1.702), config.get("swiglu_limit", float, 7.0)
    return GptOssSpec(
        **vars(attention),
        num_experts=num_experts,
        experts_per_token=experts_per_token,
        activation=Activation("clamped_swiglu", slope, limit),
    )


# The published models' residual stream grows past float16's range.
FAMILIES = {"gpt_oss": Family(("GptOssForCausalLM",), _read_spec, overflows_float16=True)}
