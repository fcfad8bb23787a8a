"""Mixtral and Qwen3-MoE: Llama with a mixture of experts (MoE) and a softmax router."""

from dataclasses import dataclass, replace

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.experts import Experts, ExpertSizes, Moe
from gpu_worker.layers.mlp import Mlp
from gpu_worker.layers.rope import read_rope
from gpu_worker.layers.routers import SoftmaxRouter, load_router_linear
from gpu_worker.loading.attention_config import read_head_dim, read_layer_windows
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family
from gpu_worker.models.llama import LlamaSpec, read_plain_spec

# These are transformers' defaults for keys that config.json omits.
_MIXTRAL_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts_per_tok": 2,
}
_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "num_experts_per_tok": 8,
}


@dataclass(frozen=True)
class MixtralSpec(LlamaSpec):
    expert_sizes: ExpertSizes
    experts_per_token: int
    normalizes_shares: bool = True
    dense_layers: frozenset[int] = frozenset()

    def load_mlp(self, weights: Weights, shard: Shard, index: int) -> Mlp:
        if index in self.dense_layers:
            return super().load_mlp(weights, shard, index)
        # Mixtral's files mostly keep a name that transformers has dropped.
        layer, sizes = f"{self.prefix}layers.{index}", self.expert_sizes
        name, stored = f"{layer}.mlp", f"{layer}.block_sparse_moe"
        stored = stored if weights.has_module(f"{stored}.gate") else name
        gate = load_router_linear(weights, f"{name}.gate", sizes[:2], f"{stored}.gate")
        return Moe(
            SoftmaxRouter(gate, self.experts_per_token, self.normalizes_shares),
            Experts.load(weights, f"{name}.experts", sizes, shard, f"{stored}.experts"),
        )


def _read_mixtral(config: Config) -> MixtralSpec:
    config = config.with_defaults(_MIXTRAL_DEFAULTS)
    return _read_shared(config, 8, "intermediate_size", has_window=True)


def read_qwen_spec(config: Config) -> MixtralSpec:
    config = config.with_defaults(_QWEN_DEFAULTS)
    # Unlike Qwen3's, its window is on every layer, whatever max_window_layers says.
    has_window = config.get("use_sliding_window", bool, False)
    spec = _read_shared(config, 128, "moe_intermediate_size", has_window)
    has_bias = config.get("attention_bias", bool, False)
    return replace(
        spec,
        has_qkv_bias=has_bias,
        has_output_bias=has_bias,
        has_head_norm=True,
        normalizes_shares=config.get("norm_topk_prob", bool, False),
        dense_layers=read_dense_layers(config),
    )


def _read_shared(config: Config, num_experts: int, size_key: str, has_window: bool) -> MixtralSpec:
    """`num_experts` is the default."""
    window = (config.optional("sliding_window", int) or 0) if has_window else 0
    plain = read_plain_spec(config, read_rope(config, read_head_dim(config)), window)
    if read_layer_windows(config, window) not in (None, plain.layer_windows):
        config.refuse("layer_types", "sliding_window is for all the layers or for none")
    count, k = read_expert_counts(config, num_experts)
    sizes = ExpertSizes(count, plain.hidden_size, config.get(size_key, int))
    return MixtralSpec(**vars(plain), expert_sizes=sizes, experts_per_token=k)


def read_expert_counts(config: Config, default: int) -> tuple[int, int]:
    """Return how many experts there are, which has two keys, and how many a token goes to."""
    count = config.get("num_experts", int, config.get("num_local_experts", int, default))
    if config.get("num_local_experts", int, count) != count:
        config.refuse("num_local_experts", f"num_experts is {count}")
    k = config.get("num_experts_per_tok", int)
    if k > count:
        config.refuse("num_experts_per_tok", f"there are only {count} experts")
    return count, k


def read_dense_layers(config: Config) -> frozenset[int]:
    """Return the layers of a Qwen model that have a plain MLP in place of experts."""
    layers = range(config.get("num_hidden_layers", int))
    listed = config.values.get("mlp_only_layers") or []
    if not isinstance(listed, list) or any(type(n) is not int or n not in layers for n in listed):
        config.refuse("mlp_only_layers", f"expected a list of numbers below {len(layers)}")
    stride = config.get("decoder_sparse_step", int, 1)
    return frozenset(n for n in layers if n in listed or (n + 1) % stride)


FAMILIES = {
    "mixtral": Family(("MixtralForCausalLM",), _read_mixtral),
    "qwen3_moe": Family(("Qwen3MoeForCausalLM",), read_qwen_spec),
}
