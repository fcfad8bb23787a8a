"""A KV cache in 8 bits, and weights streamed from the host. On a GPU if there is one."""

import gc
import json

import psutil
import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from gpu_worker.startup import host_budget
from octavo.bench.shapes import STANDARD_CONFIG
from octavo_api.runtime.process import StartupError
from tests.support import parity
from tests.support.checkpoints import TINY_GEMMA2, tiny_model
from tests.support.drafters import FEW_TOKENS, PROMPTS, num_accepted, without_drafts
from tests.support.in_process import Engine
from tests.support.quantized import edited

LONG = {"max_tokens": 24, "ignore_eos": True}
SMALL = {"tokens_per_block": 4, "kv_blocks": 50, "max_batch_tokens": 64, "max_batch_size": 6}


def with_rounded_kv(kv_dtype):
    """transformers' model, which attends to keys and values as the cache would give them back."""

    def rounded(x):
        step = x.abs().amax(dim=-1, keepdim=True) / (448 if kv_dtype == "fp8" else 127)
        codes = (x / step).to(torch.float8_e4m3fn) if kv_dtype == "fp8" else (x / step).round()
        return codes.float() * step

    def attend(module, query, key, value, *args, **kwargs):
        return sdpa_attention_forward(module, query, rounded(key), rounded(value), *args, **kwargs)

    AttentionInterface.register("rounded", attend)
    model = tiny_model()
    model.set_attn_implementation("rounded")
    return model


@pytest.mark.parametrize("kv_dtype", ["fp8", "int8"])
def test_a_quantised_cache_is_smaller_and_changes_only_the_rounding(tmp_path, kv_dtype):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    drafting = {"speculation": "lookahead", "adaptive_speculation": False}
    engine = Engine(tmp_path, **SMALL, **drafting, kv_dtype=kv_dtype)
    # 2 layers, keys and values, 2 heads, and 4 tokens of 16 codes and a float32.
    assert engine.runner.groups[0].describe().block_bytes == 2 * 2 * 2 * 4 * (16 + 4)
    assert engine.runner.limits.groups[0].block_bytes == 2 * 2 * 2 * 4 * (16 + 4)
    requests = [(prompt, LONG | {"logit_bias": FEW_TOKENS}) for prompt in PROMPTS]
    answers = engine.generate_all(requests)
    assert engine.planner.num_preemptions and num_accepted(*answers) > 20
    # The second time, a prompt's last block is copied for its matching start.
    again = [engine.generate_all(without_drafts(requests[-1:]))[0] for _ in range(2)]
    assert again[1].usage.num_cached_tokens == len(PROMPTS[-1]) - 1
    assert again[0].token_ids == again[1].token_ids

    def median_error(reference):
        """A value that lies on the edge between two codes may go either way."""
        errors = [
            parity.logprob_errors(reference, prompt, it)
            for prompt, it in zip([*PROMPTS, PROMPTS[-1]], [*answers, again[1]], strict=True)
        ]
        return torch.cat(errors).median()

    assert median_error(with_rounded_kv(kv_dtype)) < 1e-3 < median_error(model)


def resident_share(engine):
    stored = [layer.stored for layer in engine.runner._model.linears()]
    return sum(it.num_bytes for it in stored if it.tensors()) / sum(it.num_bytes for it in stored)


@pytest.mark.parametrize(
    ("model_type", "overrides", "share"),
    [("llama", {"num_hidden_layers": 6}, 0.5), ("gpt2", {}, 0), ("gemma2", TINY_GEMMA2, 0.75)],
)
def test_streamed_weights_give_the_same_tokens(tmp_path, model_type, overrides, share):
    model = tiny_model(model_type, **overrides)
    model.save_pretrained(tmp_path)
    engine = Engine(tmp_path, **SMALL, gpu_weights_percent=share)
    assert resident_share(engine) == pytest.approx(share, abs=0.1)
    answers = engine.generate_all([(prompt, LONG) for prompt in PROMPTS[::2]])
    for prompt, answer in zip(PROMPTS[::2], answers, strict=True):
        parity.assert_greedy_match(model, prompt, answer)


@pytest.mark.parametrize("mode", ["fp8", "w8a8", "int4"])
def test_quantised_weights_stream_and_verify_drafts_too(tmp_path, mode):
    tiny_model(hidden_size=192, intermediate_size=128).save_pretrained(tmp_path)
    # By default the depth goes by how long steps take, and the steps' sizes change the rounding.
    drafting = {"speculation": "ngram", "adaptive_speculation": False, "pipeline_depth": 2}
    streamed = Engine(tmp_path, **SMALL, **drafting, quantization=mode, gpu_weights_percent=0)
    assert not resident_share(streamed)
    options = LONG | {"logit_bias": FEW_TOKENS}
    resident = Engine(tmp_path, **SMALL, **drafting, quantization=mode)
    answer, expected = (engine.generate(PROMPTS[3], **options) for engine in (streamed, resident))
    assert (answer.token_ids, answer.logprobs) == (expected.token_ids, expected.logprobs)
    assert num_accepted(answer)


def test_streamed_weights_count_as_pinned_and_must_fit_the_host(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    engine = Engine(tmp_path, gpu_weights_percent=0)
    num_bytes = engine._replica.memory._cache_bytes()
    layer_bytes = sum(layer.stored.num_bytes for layer in engine.runner._model.linears())
    assert num_bytes == pytest.approx(layer_bytes, rel=0.01)
    monkeypatch.setattr(host_budget, "memory_limit", lambda: (num_bytes // 2, "container"))
    monkeypatch.setattr(host_budget.HostBudget, "check_settings", lambda self: None)
    with pytest.raises(StartupError, match=r"host memory is too small.*--gpu-weights-percent"):
        Engine(tmp_path, gpu_weights_percent=0)


def test_a_loaded_checkpoint_does_not_count_against_the_hosts_memory(tmp_path):
    """Its mapped pages would be in the resident size that the host's caches are fitted to."""
    tiny_model().save_pretrained(plain := tmp_path / "plain")
    drafting = {"speculation": "draft-model", "draft_model": str(edited("awq", tmp_path / "awq"))}
    gc.disable()
    try:
        Engine(plain, quantization="int8", gpu_weights_percent=0.5)
        Engine(plain, **drafting)
        paths = [it.path for it in psutil.Process().memory_maps()]
    finally:
        gc.enable()
    assert not [path for path in paths if path.startswith(str(tmp_path))]


@pytest.mark.gpu
def test_streaming_half_of_a_real_shape_frees_that_memory(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(STANDARD_CONFIG))
    settings = SMALL | {"random_weights": True, "dtype": "bfloat16"}
    outputs, sizes = [], []
    for share in (1, 0.5):
        engine = None
        gc.collect()
        before = torch.cuda.memory_allocated()
        engine = Engine(tmp_path, **settings, gpu_weights_percent=share)
        sizes.append(torch.cuda.memory_allocated() - before)
        answer = engine.generate(PROMPTS[4], max_tokens=8, ignore_eos=True)
        outputs.append((answer.token_ids, answer.logprobs))
    layer_bytes = [layer.stored.num_bytes for layer in engine.runner._model.linears()]
    print(f"GPU memory: {sizes[0] / 2**30:.2f} GiB, and {sizes[1] / 2**30:.2f} with half streamed")
    assert outputs[0] == outputs[1]
    # Two buffers of the largest matrix's size come in their place.
    freed = sum(layer_bytes) / 2 - 2 * max(layer_bytes)
    assert sizes[0] - sizes[1] == pytest.approx(freed, rel=0.03)
