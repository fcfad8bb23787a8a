"""Model shapes: the sizes of a config.json, which the benchmark runs with random weights."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from octavo_api.settings.text_files import read_text

SHAPE_SETTINGS = {"random_weights": True, "device": "cuda", "dtype": "bfloat16"}

# The standard shape is that of Llama 3.1 8B.
STANDARD_CONFIG: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
STANDARD_KV_BYTES_PER_TOKEN = 128 << 10


def _decoder(
    model_type: str, hidden: int, layers: int, heads: int, kv_heads: int, mlp: int, vocab: int
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocab,
        # This is enough for every workload, though some of the models were trained on less.
        "max_position_embeddings": 65536,
    }


CONFIGS: dict[str, dict[str, Any]] = {
    "llama-8b": STANDARD_CONFIG,
    "llama-70b": STANDARD_CONFIG
    | {"hidden_size": 8192, "intermediate_size": 28672}
    | {"num_hidden_layers": 80, "num_attention_heads": 64},
    "qwen3-0.6b": _decoder("qwen3", 1024, 28, 16, 8, 3072, 151936)
    | {"head_dim": 128, "tie_word_embeddings": True},
    "qwen3-30b-a3b": _decoder("qwen3_moe", 2048, 48, 32, 4, 6144, 151936)
    | {"head_dim": 128, "moe_intermediate_size": 768}
    | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    "gpt-oss-20b": _decoder("gpt_oss", 2880, 24, 64, 8, 2880, 201088)
    | {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
    "deepseek-v2-lite": _decoder("deepseek_v2", 2048, 27, 16, 16, 10944, 102400)
    | {"q_lora_rank": None, "kv_lora_rank": 512, "v_head_dim": 128}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    | {"moe_intermediate_size": 1408, "n_routed_experts": 64, "n_shared_experts": 2}
    | {"num_experts_per_tok": 6, "first_k_dense_replace": 1, "topk_method": "greedy"}
    | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "routed_scaling_factor": 1.0},
    "gemma3-4b": _decoder("gemma3_text", 2560, 34, 8, 4, 10240, 262208)
    | {"head_dim": 256, "sliding_window": 1024, "query_pre_attn_scalar": 256},
    "bert-base": {"architectures": ["BertModel"], "model_type": "bert", "vocab_size": 30522}
    | {"hidden_size": 768, "intermediate_size": 3072, "max_position_embeddings": 512}
    | {"num_hidden_layers": 12, "num_attention_heads": 12},
}


class Shape(NamedTuple):
    name: str
    config_json: str

    def __str__(self) -> str:
        return f"the {self.name} shape"

    @property
    def vocab_size(self) -> int | None:
        config = json.loads(self.config_json)
        size = (config.get("text_config") or config).get("vocab_size")
        return size if isinstance(size, int) else None


SHAPES = {name: Shape(name, json.dumps(config)) for name, config in CONFIGS.items()}
STANDARD_SHAPE = SHAPES["llama-8b"]


def read_shape(path: Path) -> Shape:
    """Read a config file or a folder's config.json, and name it after the file or the folder.

    It raises OSError or ValueError. The worker checks what the config says.
    """
    file = (path / "config.json" if path.is_dir() else path).absolute()
    text = read_text(file)
    config = json.loads(text)
    if not isinstance(config, dict) or not isinstance(config.get("text_config") or {}, dict):
        raise ValueError("it is not a model's config")
    return Shape(file.parent.name if file.name == "config.json" else file.stem, text)
