"""Model types that have no file of ours, served through a trace of transformers' module."""

import json
from collections import Counter

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification
from transformers.models.granite import modeling_granite

from gpu_worker.loading.config import Config
from gpu_worker.models.features import Feature, Part
from gpu_worker.models.registry import read_spec
from octavo_api.runtime.process import StartupError
from tests.support import causal_types, parity
from tests.support.causal_types import start, tiny_causal_model, tiny_config, worst_error

DOZEN = (
    *("phi3", "granite", "olmo2", "smollm3", "cohere2", "glm4_moe"),
    # These have sinks, MLA, a head of another name, learned positions, fused and renamed tensors,
    # and a vision encoder.
    *("granite_swa", "glm4_moe_lite", "gpt_neox", "opt", "sarvam_moe", "mistral3"),
)


def saved(folder, model_type, **overrides):
    model = tiny_causal_model(model_type, **overrides)
    model.save_pretrained(folder)
    return model


def spec_of(model_type, model_impl="auto", **overrides):
    return read_spec(Config(tiny_config(model_type, **overrides).to_dict()), model_impl)[1]


@pytest.mark.parametrize("model_type", DOZEN)
def test_batched_and_cached_answers_are_transformers(model_type, tmp_path, caplog):
    model = saved(tmp_path, model_type)
    assert worst_error(model, start(tmp_path)) < 1e-3
    assert "no use for" not in caplog.text


@pytest.mark.parametrize(
    ("model_type", "part"), [("minicpmv4_6", Part.LINEAR_ATTENTION), ("kimi_k25", Part.LATENT_KV)]
)
def test_a_language_model_that_tracing_serves_badly_gets_our_own_file(
    model_type, part, tmp_path, caplog
):
    model = saved(tmp_path, model_type)
    assert part in spec_of(model_type).parts
    assert worst_error(model, start(tmp_path)) < 1e-3
    assert "no use for" not in caplog.text


@pytest.mark.parametrize(
    "spoil",
    [
        lambda model: setattr(model.config, "sliding_window", 13),
        lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.38),
        lambda model: model.model.layers[1].self_attn.sinks.data.sub_(0.5),
        lambda model: [it.mul_(1.02) for name, it in model.named_buffers() if "inv_freq" in name],
    ],
    ids=["window", "scale", "sinks", "positions"],
)
def test_the_checkpoints_are_sharp_enough_to_show_a_small_fault(spoil, tmp_path):
    model = saved(
        tmp_path, "granite_swa", num_hidden_layers=2, layer_types=["sliding_attention"] * 2
    )
    spoil(model)
    assert worst_error(model, start(tmp_path)) > 3e-3


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "phi3"])
def test_a_plain_decoder_runs_on_our_fused_kernels_alone(model_type):
    spec = spec_of(model_type, "transformers")
    counts = Counter(type(it).__name__ for it in spec.plan.operations)
    expected = {"Attention": 4, "Matmul": 8, "Mlp": 4, "AddAndNormalize": 8}
    assert counts == expected | {"Normalize": 1, "LastTokens": 2}
    assert len(set(spec.layer_ropes)) == 1
    assert all(spec.layer_ropes)


def test_a_clamp_that_ordinary_inputs_never_reach_is_kept():
    assert all(spec_of("olmo", clip_qkv=None).layer_ropes)
    assert not any(spec_of("olmo", clip_qkv=200.0).layer_ropes)


def test_longrope_ends_the_context_where_transformers_changes_its_frequencies(tmp_path):
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4} | factors
    model = saved(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=128)
    assert worst_error(model, start(tmp_path)) < 1e-3
    with pytest.raises(StartupError, match="exceeds the model's 128"):
        start(tmp_path, max_model_len=129)


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("lfm2", r"layers\.0\.conv is a convolution"),
        ("minimax", r"the input of model\.layers\.1\.self_attn\.out_proj differs"),
        ("gpt_neox_japanese", "no layer of it uses transformers' attention interface"),
        ("jetmoe", "reads a tensor on the host"),
        ("llama4_text", "neither causal nor a sliding window"),
        ("camembert", "differs from transformers'"),
    ],
)
def test_a_layer_that_bypasses_the_interfaces_is_refused_by_name(model_type, reason):
    with pytest.raises(StartupError, match=rf"\(model_type {model_type}\) cannot .*{reason}"):
        spec_of(model_type)


@pytest.mark.parametrize(
    "mix", [lambda x: x + 0.01 * x.roll(1, 1), lambda x: x - 0.01 * x.mean(1, keepdim=True)]
)
def test_the_start_up_check_finds_a_slight_mixing_of_tokens(mix, monkeypatch):
    forward = modeling_granite.GraniteMLP.forward
    monkeypatch.setattr(modeling_granite.GraniteMLP, "forward", lambda it, x: forward(it, mix(x)))
    with pytest.raises(StartupError, match=r"input of model\.layers\.0\.mlp\.gate_proj differs"):
        spec_of("granite")


def test_a_models_own_code_is_never_run(tmp_path):
    saved(tmp_path, "phi3")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    values = json.loads((tmp_path / "config.json").read_text())
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    for change, reason in (
        ({"model_type": "own"}, "own code is never run"),
        ({"architectures": ["OwnForCausalLM"]}, "calls for Phi3ForCausalLM"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(values | change | {"auto_map": code}))
        with pytest.raises(StartupError, match=reason):
            start(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_model_impl_chooses():
    assert not hasattr(spec_of("llama"), "plan")
    assert hasattr(spec_of("llama", "transformers"), "plan")
    with pytest.raises(StartupError, match="model_type = 'phi3' is not supported"):
        spec_of("phi3", "native")


def test_a_multimodal_model_without_our_encoder_declares_no_images():
    assert not spec_of("mistral3").describe().HasField("images")


@pytest.mark.parametrize(
    "settings", [{"quantization": "int8"}, {"gpu_weights_percent": 0.5}], ids=str
)
def test_it_answers_as_our_own_model_does(settings, tmp_path):
    saved(tmp_path, "qwen3_moe", mlp_only_layers=[1], use_sliding_window=False)
    own, traced = (
        start(tmp_path, model_impl=it, **settings).generate([*range(9, 49)], max_tokens=1)
        for it in ("native", "transformers")
    )
    assert traced.token_ids == own.token_ids
    assert traced.logprobs == pytest.approx(own.logprobs, abs=1e-4)


def test_bfloat16_is_as_close_to_float32_as_transformers_is(tmp_path):
    model, prompts = saved(tmp_path, "olmo2"), causal_types.prompts()
    requests = [(it, {"max_tokens": 12, "ignore_eos": True}) for it in prompts]
    answers = start(tmp_path, dtype="bfloat16").generate_all(requests)
    parity.assert_within_bound(parity.with_bfloat16_copy(model), "olmo2", prompts, answers)


def test_tensors_that_transformers_passes_over_raise_no_warning(tmp_path, caplog):
    model = tiny_causal_model("gpt_neox")
    model.gpt_neox.layers[0].attention.register_buffer("masked_bias", torch.tensor(-1e9))
    model.gpt_neox.layers[0].attention.register_buffer("gain", torch.ones(2))
    model.save_pretrained(tmp_path)
    start(tmp_path)
    assert "no use for 1 of" in caplog.text
    assert "attention.gain" in caplog.text


def test_added_tokens_are_refused_where_a_second_table_would_lack_them(tmp_path):
    saved(tmp_path, "gemma3n_text")
    with pytest.raises(StartupError, match="more than its embedding"):
        start(tmp_path, adapters=True, adapter_extra_vocab_size=8)


def test_pipeline_stages_are_refused():
    assert not spec_of("granite").supports(Feature.PIPELINE_PARALLELISM)


def test_an_embedder_gives_the_hidden_state_of_transformers_base_model(tmp_path):
    model = causal_types.sharpened(AutoModel.from_config(tiny_config("olmo2")))
    model.save_pretrained(tmp_path)
    prompt = causal_types.prompts()[0]
    answer = start(tmp_path, pooling="lasttoken").generate(prompt, embedding=True, logprobs=False)
    expected = model(torch.tensor([prompt])).last_hidden_state[0, -1].detach()
    assert torch.cosine_similarity(torch.as_tensor(answer.embedding), expected, 0) > 1 - 1e-6


def test_hidden_states_that_are_transformed_before_the_head_are_not_pooled(tmp_path):
    config = tiny_config("minicpm3", dim_model_base=16)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="can only generate"):
        start(tmp_path)
