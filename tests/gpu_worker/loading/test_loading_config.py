"""config.json means to us what it means to transformers, or is refused by name."""

import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.gemma2.modeling_gemma2 import Gemma2RotaryEmbedding
from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from gpu_worker.loading.config import Config, end_token_ids
from gpu_worker.models.registry import read_spec
from octavo_api.runtime.process import StartupError

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 4096}
SCALINGS = {
    "default": ("default", {}),
    "linear": ("linear", {"factor": 4.0}),
    "dynamic": ("dynamic", {"factor": 2.0}),
    "llama3": ("llama3", LLAMA3),
    "yarn": ("yarn", YARN),
    "yarn from the whole context": ("yarn", {"factor": 2.0}),
    "yarn with a null factor": ("yarn", YARN | {"factor": None}),
    "yarn with a factor of 1": ("yarn", YARN | {"factor": 1}),
    "yarn with betas": ("yarn", YARN | {"beta_fast": 16, "beta_slow": 2}),
    "yarn untruncated": ("yarn", YARN | {"truncate": False}),
    "yarn with attention_factor": ("yarn", YARN | {"attention_factor": 0.8}),
    "yarn with one mscale": ("yarn", YARN | {"mscale": 0.7, "mscale_all_dim": 0}),
    "yarn with both mscales": ("yarn", YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}),
}
SPELLINGS = {
    "type": lambda kind, own: {"rope_theta": 500000, "rope_scaling": {"type": kind, **own}},
    "rope_type": lambda kind, own: {"rope_theta": 5e5, "rope_scaling": {"rope_type": kind, **own}},
    "rope_parameters": lambda kind, own: {
        "rope_parameters": {"rope_type": kind, "rope_theta": 5e5, **own}
    },
}


def sizes(model_type, vocab, hidden, mlp, layers, heads, kv_heads, positions, **rest):
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": positions,
        **rest,
    }


CONFIGS = {
    **{f"bare {name}": {"model_type": name} for name in ("llama", "mistral", "qwen2", "qwen3")},
    **{
        f"{name} without KV heads": {"model_type": name, "num_attention_heads": 64}
        for name in ("llama", "mistral", "qwen2", "qwen3")
    },
    "null KV heads": {
        "model_type": "qwen2",
        "num_attention_heads": 64,
        "num_key_value_heads": None,
    },
    "default Qwen windows": {"model_type": "qwen2", "use_sliding_window": True},
    "Qwen windows from layer 0": {
        "model_type": "qwen3",
        "use_sliding_window": True,
        "max_window_layers": 0,
    },
    "Mistral with layer_types": {
        "model_type": "mistral",
        "head_dim": 128,
        "layer_types": ["full_attention", "sliding_attention"] * 16,
    },
    "Llama 1": {"model_type": "llama", "max_sequence_length": 2048, "pad_token_id": 0},
    "Llama 2": sizes(
        *("llama", 32000, 8192, 28672, 80, 64, 8, 4096),
        rms_norm_eps=1e-5,
        rope_scaling=None,
        pretraining_tp=1,
    ),
    "Llama 3.1": sizes(
        *("llama", 128256, 4096, 14336, 32, 32, 8, 131072),
        rope_theta=500000.0,
        rope_scaling={"rope_type": "llama3", **LLAMA3},
        attention_bias=False,
    ),
    "Mistral v0.1": sizes("mistral", 32000, 4096, 14336, 32, 32, 8, 32768, sliding_window=4096),
    "Mistral v0.3": sizes(
        *("mistral", 32768, 4096, 14336, 32, 32, 8, 32768), sliding_window=None, rope_theta=1e6
    ),
    "Qwen2.5": sizes(
        *("qwen2", 151936, 896, 4864, 24, 14, 2, 32768),
        rope_theta=1e6,
        sliding_window=32768,
        use_sliding_window=False,
        max_window_layers=21,
        tie_word_embeddings=True,
    ),
    "Qwen3": sizes(
        *("qwen3", 151936, 1024, 3072, 28, 16, 8, 40960),
        head_dim=128,
        rope_theta=1000000,
        sliding_window=None,
        tie_word_embeddings=True,
    ),
}

GEMMA3 = {"model_type": "gemma3_text"}
GEMMAS = {
    "bare Gemma 2": {"model_type": "gemma2"},
    "bare Gemma 3": GEMMA3,
    "Gemma 2 27B": sizes(
        *("gemma2", 256000, 4608, 36864, 46, 32, 16, 8192),
        head_dim=128,
        query_pre_attn_scalar=144,
        hidden_act="gelu",
        sliding_window_size=4096,
        rope_theta=10000.0,
    ),
    "Gemma 2 without caps": {
        "model_type": "gemma2",
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    },
    "Gemma 3 1B": sizes(
        *("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 32768),
        sliding_window=512,
        sliding_window_pattern=6,
        rope_theta=1000000,
        rope_local_base_freq=10000,
        rope_scaling=None,
        attn_logit_softcapping=None,
    ),
    "Gemma 3 in the old spelling": GEMMA3
    | {
        "sliding_window_pattern": 3,
        "rope_theta": 5e5,
        "rope_local_base_freq": 2e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "final_logit_softcapping": 20.0,
    },
    "Gemma 3 with one RoPE given": GEMMA3
    | {"rope_parameters": {"full_attention": {"rope_type": "yarn", **YARN}}},
}


def ours(values):
    return read_spec(Config(values))[1]


def theirs(folder, values):
    (folder / "config.json").write_text(json.dumps(values))
    return AutoConfig.from_pretrained(folder)


def assert_same_rope(spec, reference):
    rotary = LlamaRotaryEmbedding(reference)
    torch.testing.assert_close(spec.layer_ropes[0].frequencies, rotary.inv_freq, rtol=2e-6, atol=0)
    assert spec.layer_ropes[0].amplitude == pytest.approx(rotary.attention_scaling)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_rope_scalings_match_however_they_are_spelt(tmp_path, scaling, spelling):
    values = {"model_type": "llama", "max_position_embeddings": 16384}
    values |= SPELLINGS[spelling](*SCALINGS[scaling])
    assert_same_rope(ours(values), theirs(tmp_path, values))


def test_a_top_level_trained_context_beats_the_scalings_own(tmp_path):
    values = {"model_type": "llama", "original_max_position_embeddings": 512}
    values |= SPELLINGS["type"]("yarn", YARN)
    assert_same_rope(ours(values), theirs(tmp_path, values))


def test_yarn_lengthens_the_context():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert ours(CONFIGS["Qwen2.5"] | {"rope_scaling": scaling}).max_positions == 131072


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_llama_family_has_transformers_values(tmp_path, name, is_saved_again):
    values = CONFIGS[name]
    reference = theirs(tmp_path, values)
    if is_saved_again:
        values = json.loads(reference.to_json_string()) | {"model_type": values["model_type"]}
    spec = ours(values)
    window = getattr(reference, "sliding_window", None) or 0
    kinds = getattr(reference, "layer_types", ["sliding_attention"] * reference.num_hidden_layers)
    head_dim = reference.hidden_size // reference.num_attention_heads
    expected = {
        "vocab_size": reference.vocab_size,
        "hidden_size": reference.hidden_size,
        "mlp_size": reference.intermediate_size,
        "num_heads": reference.num_attention_heads,
        "num_kv_heads": reference.num_key_value_heads,
        "head_dim": getattr(reference, "head_dim", head_dim),
        "max_positions": reference.max_position_embeddings,
        "norm_eps": reference.rms_norm_eps,
        "is_tied": reference.tie_word_embeddings,
        "has_output_bias": getattr(reference, "attention_bias", False),
        "has_mlp_bias": getattr(reference, "mlp_bias", False),
        "layer_windows": tuple(window * (kind == "sliding_attention") for kind in kinds),
    }
    assert {key: getattr(spec, key) for key in expected} == expected
    assert_same_rope(spec, reference)


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", GEMMAS)
def test_gemma_has_transformers_values(tmp_path, name, is_saved_again):
    reference = theirs(tmp_path, GEMMAS[name])
    spec = ours(json.loads(reference.to_json_string()) if is_saved_again else GEMMAS[name])
    kinds = reference.layer_types
    expected = {
        "vocab_size": reference.vocab_size,
        "hidden_size": reference.hidden_size,
        "mlp_size": reference.intermediate_size,
        "num_heads": reference.num_attention_heads,
        "num_kv_heads": reference.num_key_value_heads,
        "head_dim": reference.head_dim,
        "max_positions": reference.max_position_embeddings,
        "norm_eps": reference.rms_norm_eps,
        "is_tied": reference.tie_word_embeddings,
        "attention_scale": reference.query_pre_attn_scalar**-0.5,
        "attention_cap": reference.attn_logit_softcapping or 0,
        "logit_cap": reference.final_logit_softcapping or 0,
        "layer_windows": tuple(reference.sliding_window * (k != "full_attention") for k in kinds),
    }
    assert {key: getattr(spec, key) for key in expected} == expected
    is_gemma2 = reference.model_type == "gemma2"
    rotary = (Gemma2RotaryEmbedding if is_gemma2 else Gemma3RotaryEmbedding)(reference)
    for kind, rope in zip(kinds, spec.layer_ropes, strict=True):
        prefix = "" if is_gemma2 else f"{kind}_"
        frequencies = getattr(rotary, f"{prefix}inv_freq")
        torch.testing.assert_close(rope.frequencies, frequencies, rtol=2e-6, atol=0)
        assert rope.amplitude == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"))


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"n_embd": 1600, "n_head": 25, "n_layer": 48, "n_ctx": 1024, "n_inner": None},
        {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 3, "n_layer": 5},
        {"max_position_embeddings": 256, "n_inner": 100, "tie_word_embeddings": False},
    ],
)
def test_gpt2_has_transformers_values(tmp_path, values):
    values = {"model_type": "gpt2", **values}
    spec, reference = ours(values), theirs(tmp_path, values)
    expected = {
        "vocab_size": reference.vocab_size,
        "hidden_size": reference.n_embd,
        "num_heads": reference.n_head,
        "mlp_size": reference.n_inner or 4 * reference.n_embd,
        "max_positions": reference.n_positions,
        "norm_eps": reference.layer_norm_epsilon,
        "is_tied": reference.tie_word_embeddings,
        "layer_windows": (0,) * reference.n_layer,
    }
    assert {key: getattr(spec, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("model_type", "saved_as", "code"),
    [
        ("qwen2", "FSDPQwen2ForCausalLM", None),
        ("llama", "LLaMAForCausalLM", None),
        ("llama", "ParametrizedLlamaForCausalLM", None),
        ("llama", "FSDPLlamaForCausalLM", {"AutoModelForCausalLM": "modeling.LlamaForCausalLM"}),
        ("gpt2", "FSDPGPT2LMHeadModel", None),
    ],
)
def test_a_trainers_subclass_loads_as_the_class_that_transformers_takes(model_type, saved_as, code):
    plain = {"model_type": model_type}
    name, spec = read_spec(Config(plain | {"architectures": [saved_as], "auto_map": code}))
    assert name == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    assert spec.describe() == read_spec(Config(plain))[1].describe()


OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_sparse.SparseLlamaForCausalLM"}}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["RwkvForCausalLM"]}, "RwkvForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": ["Qwen2ForCausalLM"]}, "calls for LlamaForCausalLM"),
        ({"architectures": ["FSDPLlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"architectures": ["FSDPQwen2ForCausalLM"]}, "calls for LlamaForCausalLM"),
        (OWN_CODE | {"architectures": ["SparseLlamaForCausalLM"]}, "SparseLlamaForCausalLM"),
        (OWN_CODE | {"architectures": ["FSDPSparseLlamaForCausalLM"]}, "SparseLlamaForCausalLM"),
        ({"architectures": 5}, "architectures = 5"),
        ({"model_type": "vit"}, "model_type = 'vit'"),
        ({"model_type": None}, "no model_type"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ({"model_type": "gpt2", "activation_function": "mish"}, "activation_function = 'mish'"),
        ({"model_type": "gpt2", "n_head": 7}, "n_head = 7"),
        ({"is_causal": False}, "is_causal = False"),
        ({"per_layer_config": {"1": {"sliding_window": 8}}}, "per_layer_config.1.sliding_window"),
        ({"per_layer_config": {"32": {}}}, "per_layer_config.32"),
        ({"per_layer_config": {"1": 4}}, "per_layer_config.1 = 4"),
        ({"per_layer_config": {"01": {"num_key_value_heads": 5}}}, "01.num_key_value_heads = 5"),
        ({"model_type": "gpt2", "per_layer_config": {"1": {"n_head": 2}}}, "per_layer_config"),
        (GEMMA3 | {"per_layer_config": {"1": {"head_dim": 2}}}, "per_layer_config"),
        (GEMMA3 | {"architectures": ["Gemma3ForConditionalGeneration"]}, "ConditionalGeneration"),
        (GEMMA3 | {"use_bidirectional_attention": True}, "use_bidirectional_attention = True"),
        (GEMMA3 | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0"),
        (GEMMA3 | {"hidden_activation": "gelu"}, "hidden_activation = 'gelu'"),
        (GEMMA3 | {"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters.rope_theta"),
        (GEMMA3 | {"rope_scaling": {"type": "linear", "factor": 8}}, "rope_scaling.factor = 8"),
        ({"model_type": "gemma2", "sliding_window": None}, "no sliding_window"),
        ({"hidden_size": "4096"}, "hidden_size = '4096'"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"hidden_size": 16}, "num_attention_heads = 32"),
        ({"head_dim": 15}, "head_dim = 15"),
        ({"num_hidden_layers": 0}, "num_hidden_layers = 0"),
        ({"num_key_value_heads": 5}, "num_key_value_heads = 5"),
        ({"vocab_size": True}, "vocab_size = True"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings = 'false'"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps = nan"),
        ({"layer_types": 32}, "layer_types = 32"),
        ({"layer_types": [["full_attention"]] * 32}, "layer_types"),
        ({"layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ({"rope_theta": float("inf")}, "rope_theta = inf"),
        ({"rope_theta": 10**400}, "rope_theta = 1000"),
        ({"rope_theta": 1, "rope_scaling": {"type": "yarn", **YARN}}, "rope_theta = 1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"rope_scaling": "yarn"}, "rope_scaling = 'yarn'"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_scaling.type = 'longrope'"),
        ({"rope_parameters": {"rope_type": "mrope"}}, "rope_parameters.rope_type = 'mrope'"),
        ({"rope_scaling": {"type": "linear"}}, "no rope_scaling.factor"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_scaling.factor = 2.0"),
        ({"rope_scaling": {"type": "yarn", "alpha": 2, **YARN}}, "rope_scaling.alpha = 2"),
        (
            {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", **YARN}},
            "change rope_theta from 1000000.0 to 10000.0",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_by_name(change, named):
    with pytest.raises(StartupError, match=named):
        ours({"model_type": "llama"} | change)


def test_end_ids_are_gathered_from_both_configs():
    assert end_token_ids({"eos_token_id": 7}, {"eos_token_id": [9, 0]}, {}) == [0, 7, 9]
    with pytest.raises(StartupError, match="eos_token_id = '</s>'"):
        end_token_ids({"eos_token_id": "</s>"})
