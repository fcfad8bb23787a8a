"""Hybrid models' other forms and features. test_families.py has what every family must do."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_worker.loading.config import Config
from gpu_worker.models.registry import read_spec
from octavo_api.runtime.process import StartupError
from tests.support import formulas, parity
from tests.support.checkpoints import save_tiny
from tests.support.families import nemotron_h, qwen3_5, qwen3_next
from tests.support.in_process import Engine
from tests.support.quantized import load_modules
from tests.support.recurrent import VOCAB_SIZE
from tests.support.serving import random_prompts

OPTIONS = parity.OPTIONS | {"max_tokens": 6}
PROMPTS = random_prompts([1, 40], VOCAB_SIZE)
SIZES = {"device": "cpu", "max_batch_size": 8}
MODELS = {"qwen3_next": qwen3_next, "nemotron_h": nemotron_h}


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp(request.param), MODELS[request.param]()
    model.save_pretrained(folder)
    return SimpleNamespace(folder=folder, model=model)


def check(model, engine, prompts=PROMPTS, **options):
    completions = engine.generate_all([(prompt, OPTIONS | options) for prompt in prompts])
    for prompt, completion in zip(prompts, completions, strict=True):
        parity.assert_greedy_match(model, prompt, completion)


@pytest.mark.parametrize("is_original", [False, True], ids=["new names", "original names"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: qwen3_5("qwen3_5_text", tie_word_embeddings=True),
        lambda: qwen3_5("qwen3_5_moe_text", layer_types=None, full_attention_interval=3),
        lambda: nemotron_h(
            moe_latent_size=16, mlp_bias=True, use_bias=True, time_step_limit=(0.3, 1.2)
        ),
    ],
    ids=["tied text", "text with experts", "latent experts"],
)
def test_other_forms_give_transformers_answers(tmp_path, caplog, make, is_original):
    (model := make()).save_pretrained(tmp_path, save_original_format=is_original)
    check(model, Engine(tmp_path, **SIZES))
    assert "no use for" not in caplog.text


def test_nemotrons_published_spelling_of_its_layers_gives_the_same_model(tmp_path):
    (model := nemotron_h()).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["layers_block_type"]
    config |= {"hybrid_override_pattern": "M-*EME", "time_step_limit": [0, float("inf")]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(model, Engine(tmp_path, **SIZES))


def test_a_next_turn_and_a_third_request_compute_little_more_than_a_dense_models(tmp_path):
    qwen3_5("qwen3_5_text").save_pretrained(tmp_path / "hybrid")
    save_tiny(tmp_path / "dense", max_position_embeddings=8192)
    shared, question, *others = random_prompts([4096, 30, 200, 200, 200], VOCAB_SIZE)

    def count_computed(folder):
        engine = Engine(folder, kv_blocks=512, **SIZES)

        def run(prompt, max_tokens=1):
            completion = engine.generate(prompt, max_tokens=max_tokens, ignore_eos=True)
            return len(prompt) - completion.usage.num_cached_tokens, completion.token_ids

        *_, (third, _) = (run(shared + other) for other in others)
        first_turn = others[0]
        _, output = run(first_turn, 165)
        whole_history, _ = run(first_turn + output + question)
        # Qwen's template drops earlier reasoning, and with it the prompt's opening "<think>".
        without_reasoning, _ = run(first_turn[:-4] + output[-20:] + question)
        return torch.tensor([third, whole_history, without_reasoning])

    extra = count_computed(tmp_path / "hybrid") - count_computed(tmp_path / "dense")
    assert extra.max() <= 128


def test_a_shared_prefix_is_computed_once_and_read_once(saved):
    engine = Engine(saved.folder, shared_prefix_attention="always", **SIZES)
    shared, *tails = random_prompts([288, 20, 30, 40], VOCAB_SIZE)
    check(saved.model, engine, [shared + tail for tail in tails])
    assert engine.core.counters.num_step_tokens == 288 + 90 + 3 * 5
    assert engine.core.counters.num_shared_tokens > 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_triton_kernels_give_the_same_answers_in_the_interpreter(saved, monkeypatch):
    pytest.importorskip("triton", minversion="3.9")  # older interpreters fail on new NumPy
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    check(saved.model, Engine(saved.folder, **SIZES), [PROMPTS[1][:9]], max_tokens=2)


def test_beams_are_transformers(saved):
    options = {"beam_width": 3, "max_tokens": 6, "min_tokens": 6}
    expected = formulas.their_beams(saved.model, PROMPTS[1], options, use_cache=False)
    formulas.assert_beams(Engine(saved.folder, **SIZES).generate(PROMPTS[1], **options), expected)


def test_streamed_weights_give_the_same_answers(saved):
    check(saved.model, Engine(saved.folder, gpu_weights_percent=0.3, **SIZES))


def test_a_quantised_kv_cache_changes_the_answers_only_a_little(saved):
    completion = Engine(saved.folder, kv_dtype="int8", **SIZES).generate(PROMPTS[1], **OPTIONS)
    assert 1e-5 < parity.logprob_errors(saved.model, PROMPTS[1], completion).max() < 0.1


@torch.no_grad()
def test_quantised_weights_give_transformers_answers_with_those_weights(saved):
    rounded = copy.deepcopy(saved.model)
    for name, target in load_modules(saved.folder, quantization="int8").items():
        name = name.replace("backbone.", "model.")
        if not target.layer.num_experts:
            order = torch.cat([torch.arange(target.num_outputs)[it] for it in target.cut.rows])
            rounded.get_parameter(f"{name}.weight")[order] = target.matrix()
        elif not name.endswith(".gate_proj"):
            is_gated = len(target.layer.cuts) == 2
            stacked = rounded.get_parameter(name.replace(".up_", ".gate_up_") if is_gated else name)
            stacked.copy_(target.layer.matrix().view_as(stacked))
    check(rounded, Engine(saved.folder, quantization="int8", **SIZES))


@torch.no_grad()
def test_block_fp8_loads_with_the_small_projections_left_plain(tmp_path):
    """Qwen's FP8 files are laid out like this."""
    sizes = ("hidden_size", "intermediate_size", "head_dim", "linear_key_head_dim")
    model = qwen3_5("qwen3_5_text", **dict.fromkeys(sizes, 128), linear_value_head_dim=64)
    model.save_pretrained(tmp_path, save_original_format=False)
    tensors, plain = load_file(tmp_path / "model.safetensors"), []
    for name, module in model.model.named_modules(prefix="model"):
        if name.endswith(("in_proj_a", "in_proj_b")):
            plain.append(name)
        elif isinstance(module, torch.nn.Linear):
            blocks = module.weight.view(-1, 128, module.in_features // 128, 128)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            codes = (blocks / scales).to(torch.float8_e4m3fn)
            blocks.copy_(codes.float() * scales)
            tensors[f"{name}.weight"] = codes.view_as(module.weight)
            tensors[f"{name}.weight_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, tmp_path / "model.safetensors")
    model.config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", *plain],
    }
    model.config.save_pretrained(tmp_path)
    for name, target in load_modules(tmp_path).items():
        weight = model.get_parameter(f"{name}.weight")
        torch.testing.assert_close(
            target.matrix(), torch.cat([weight[it] for it in target.cut.rows])
        )


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("qwen3_next", "layer_types", ["linear_attention"] * 48),
        ("qwen3_next", "linear_num_key_heads", 5),
        ("qwen3_5_text", "attn_output_gate", False),
        ("nemotron_h", "hybrid_override_pattern", "M*X"),
        ("nemotron_h", "hybrid_override_pattern", "ME"),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "time_step_limit", [0]),
    ],
)
def test_other_config_values_are_refused_by_name(model_type, key, value):
    values = {"model_type": model_type, "hybrid_override_pattern": "M*", key: value}
    with pytest.raises(StartupError, match=f"config.json: {key}"):
        read_spec(Config(values))
