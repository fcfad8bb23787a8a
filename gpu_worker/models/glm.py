"""GLM-4: a Llama that rotates half of each head, in interleaved pairs, and fuses gate and up.

Model type glm4 also normalises the outputs of attention and of the MLP.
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
from gpu_worker.models.llama import LlamaSpec, read_plain_spec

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


FAMILIES = {
    "glm": Family(("GlmForCausalLM",), partial(read_spec, has_output_norms=False)),
    "glm4": Family(
        ("Glm4ForCausalLM",), partial(read_spec, has_output_norms=True), overflows_float16=True
    ),
}
