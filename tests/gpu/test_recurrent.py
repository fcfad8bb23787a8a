"""Recurrent and hybrid models in bfloat16 with graphs on, at the real models' widths."""

import copy
from functools import partial

import pytest
import torch

from octavo import Client
from tests.support import parity
from tests.support.families import nemotron_h, qwen3_5, qwen3_next
from tests.support.gpu import DEVICE, serve
from tests.support.recurrent import recurrent_model
from tests.support.served_adapters import make_sample
from tests.support.serving import generate_all, random_prompts, worker_status

pytestmark = pytest.mark.gpu

VOCAB_SIZE = 2048
SIZES = {
    "mamba": {"hidden_size": 2560, "state_size": 16, "num_hidden_layers": 2},
    "recurrent_gemma": {
        "hidden_size": 2560,
        "lru_width": 2560,
        "intermediate_size": 4096,
        "num_attention_heads": 10,
        "num_hidden_layers": 4,
        "attention_window_size": 256,
        "logits_soft_cap": 30.0,
        # With a tied head, a model this wide would be certain to repeat its last token.
        "tie_word_embeddings": False,
    },
}
QWEN = {
    "hidden_size": 2048,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
QWEN_ROPE = {"rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25}}
QWEN_EXPERTS = {
    "num_experts": 16,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
# It has half of Nemotron 3 Nano's Mamba-2 heads, for the sake of transformers' memory.
NEMOTRON = {
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "num_attention_heads": 32,
    "head_dim": 128,
    "n_groups": 4,
    "mamba_num_heads": 32,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "hybrid_override_pattern": "M*EM-",
}


def nemotron_with_sure_choices(**overrides):
    """Two experts are never chosen, so the bound measures rounding and not luck.

    Its sixth expert weighs about as much as its first. Where the sixth and the seventh nearly tie,
    rounding swaps them in about one token of a hundred, in transformers' bfloat16 as in ours.
    """
    model = nemotron_h(**NEMOTRON | overrides)
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor[[1, 4]] = -2
    return model


MODELS = {name: partial(recurrent_model, name, **sizes) for name, sizes in SIZES.items()} | {
    # These have the heads of Qwen3.5-27B and of Qwen3.5-35B-A3B.
    "qwen3_5": partial(
        qwen3_5,
        "qwen3_5_text",
        **QWEN | QWEN_ROPE | {"num_attention_heads": 12, "linear_num_value_heads": 48},
    ),
    "qwen3_5_moe": partial(qwen3_5, "qwen3_5_moe_text", **QWEN | QWEN_ROPE | QWEN_EXPERTS),
    "qwen3_next": partial(qwen3_next, **QWEN | QWEN_EXPERTS),
    "nemotron_h": nemotron_with_sure_choices,
}
SETTINGS = {
    "kv_blocks": 200,
    "max_batch_size": 32,
    "max_batch_tokens": 2304,
    "peft_device_cache_percent": 0.002,
    "peft_host_cache_size": 1 << 28,
}


def run_cases(address, adapter_folder):
    """Yields (case, prompts, completions). transformers scans slowly, so few are compared."""
    options = parity.OPTIONS | {"max_tokens": 40}
    short = random_prompts([1, 2, 3, 70], VOCAB_SIZE)
    yield "alone", short[:1], generate_all(address, short[:1], **options)
    yield "batch", short, generate_all(address, short, **options)
    # Its first chunk is too large for most models' graphs.
    long = random_prompts([2400], VOCAB_SIZE)
    yield "chunked", long, generate_all(address, long, **options)
    assert 2048 < worker_status(address).peak_step_tokens < 2400
    # A second turn starts from a snapshot of the recurrent state.
    second_turn = [long[0] + short[-1]]
    completions = generate_all(address, second_turn, **options)
    assert completions[0].usage.num_cached_tokens > 2048
    yield "cached", second_turn, completions

    siblings = [long[0][:1400] + prompt for prompt in random_prompts([20] * 32, VOCAB_SIZE)]
    completions = generate_all(address, siblings, **options | {"max_tokens": 12})
    yield "shared", siblings[::16], completions[::16]

    crowd = random_prompts(range(60, 100), VOCAB_SIZE)
    completions = generate_all(address, crowd, tenant="crowd", **options | {"max_tokens": 120})
    assert worker_status(address).num_preemptions > 0
    yield "crowd", crowd[::6], completions[::6]

    with Client(address) as client:
        beams = client.generate(short[-1], beam_width=4, **options).sequences
        client.add_adapter("lora", adapter_folder)
    yield "beams", short[-1:] * 4, beams
    yield "adapter", short, generate_all(address, short, adapter="lora", **options)


def in_both_dtypes(model):
    return parity.with_bfloat16_copy(copy.deepcopy(model).to(DEVICE))


@pytest.mark.gpu_check
@pytest.mark.parametrize("model_type", MODELS)
def test_the_error_is_within_twice_transformers(tmp_path, model_type, capfd):
    model = MODELS[model_type](vocab_size=VOCAB_SIZE)
    model.save_pretrained(tmp_path / "model")
    targets = ["in_proj", "x_proj", "linear_x", "linear_out", "q_proj"]
    targets += ["in_proj_qkv", "in_proj_a", "in_proj_qkvz"]
    adapted = make_sample(tmp_path / "lora", model, target_modules=targets).model
    is_hybrid = model_type not in SIZES
    cascade = {"shared_prefix_attention": "always" if is_hybrid else "auto"}
    with serve(tmp_path / "model", capfd, **SETTINGS | cascade) as address:
        *cases, with_adapter = run_cases(address, tmp_path / "lora")
        assert (worker_status(address).num_shared_tokens > 0) == is_hybrid
    models = in_both_dtypes(model)
    for case, prompts, completions in cases:
        assert_near = assert_beams_near if case == "beams" else parity.assert_within_bound
        assert_near(models, case, prompts, completions)
    parity.assert_within_bound(in_both_dtypes(adapted), *with_adapter)


def assert_beams_near(models, case, prompts, beams):
    """A beam's tokens are not each the likeliest, which `assert_within_bound` asks."""
    errors = torch.zeros(2)
    for prompt, beam in zip(prompts, beams, strict=True):
        exact, rounded = (
            parity.chosen(parity.teacher_forced(model, prompt, beam.token_ids), beam.token_ids)
            for model in models
        )
        errors += (torch.stack((torch.tensor(beam.logprobs), rounded)) - exact).abs().mean(1)
    assert errors[0] <= 2 * errors[1], case
