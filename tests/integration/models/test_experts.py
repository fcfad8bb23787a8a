"""Mixtral and Qwen3-MoE give transformers' answers, and peft's with adapters."""

import json

import pytest
import torch
from transformers import AutoConfig

from gpu_worker.layers.experts import GroupedLinear
from gpu_worker.loading.config import Config
from gpu_worker.models.registry import read_spec
from octavo import Client, LocalServer
from octavo_api.runtime.process import StartupError
from tests.support import parity
from tests.support.adapter_kinds import generate_together
from tests.support.checkpoints import TINY, WINDOW, tiny_model
from tests.support.draft_heads import fit
from tests.support.experts import (
    TINY_MIXTRAL,
    TINY_QWEN3_MOE,
    assert_crowd_matches,
    dequantized,
    save_every_kind,
)
from tests.support.in_process import Engine
from tests.support.serving import gathering, random_prompts, wait_until_idle

PROMPTS = random_prompts(parity.PROMPT_LENGTHS, TINY["vocab_size"])
OPTIONS = parity.OPTIONS | {"max_tokens": 6}


def assert_adapters_match(server, model, folder, prompts):
    address, max_tokens = server.address, OPTIONS["max_tokens"]
    references = {None: model, **save_every_kind(folder, model)}
    requests = [(kind, prompt) for prompt in prompts for kind in references]
    with Client(address) as client:
        for kind in filter(None, references):
            client.add_adapter(kind, folder / kind)
        # Loaded beforehand, so that they all start together.
        generate_together(address, [(kind, [5]) for kind in references], max_tokens=1)
        before = client.status().workers[0].num_steps
        with gathering(server, len(requests)):
            completions = generate_together(address, requests, **OPTIONS)
        assert client.status().workers[0].num_steps - before < len(requests) * max_tokens / 2
        scored = client.generate(prompts[0], adapter="apart", prompt_logprobs=True, max_tokens=1)
    for (kind, prompt), completion in zip(requests, completions, strict=True):
        parity.assert_greedy_match(references[kind], prompt, completion, kind)
        assert not kind or completion.logprobs != pytest.approx(completions[0].logprobs, abs=1e-2)
    first, *rest = prompts[0]
    expected = parity.teacher_forced(references["apart"], [first], rest)
    assert scored.prompt_logprobs == pytest.approx(parity.chosen(expected, rest).tolist(), abs=1e-3)
    wait_until_idle(address)


def test_mixtral_however_it_is_scheduled_and_with_adapters(tmp_path):
    model = tiny_model("mixtral", **TINY_MIXTRAL)
    model.save_pretrained(tmp_path / "base")
    with LocalServer(tmp_path / "base", device="cpu", **parity.SETTINGS) as server:
        for case, prompts, completions in parity.run_cases(server.address, PROMPTS):
            for prompt, completion in zip(prompts, completions, strict=True):
                parity.assert_greedy_match(model, prompt, completion, case)
        assert_adapters_match(server, model, tmp_path, PROMPTS[:2])


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_qwen3_on_ranks_with_adapters(tmp_path, quantization):
    model = tiny_model("qwen3_moe", **TINY_QWEN3_MOE)
    model.save_pretrained(tmp_path / "base", save_original_format=False)
    settings = {"quantization": quantization} if quantization else {"pp": 2}
    if quantization:
        model = dequantized(model, tmp_path / "base", **settings)
    with LocalServer(tmp_path / "base", device="cpu", tp=2, kv_blocks=64, **settings) as server:
        assert_adapters_match(server, model, tmp_path, PROMPTS[3:4])


@pytest.mark.parametrize(
    ("model_type", "overrides", "is_fused"),
    [
        ("mixtral", TINY_MIXTRAL | {"sliding_window": WINDOW}, True),
        ("qwen3_moe", TINY_QWEN3_MOE | {"norm_topk_prob": True}, False),
    ],
)
def test_batched_chunked_and_preempted(tmp_path, model_type, overrides, is_fused):
    model = tiny_model(model_type, **overrides)
    model.save_pretrained(tmp_path, save_original_format=not is_fused)
    assert_crowd_matches(model, tmp_path)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    model, folder = tiny_model("mixtral", **TINY_MIXTRAL), tmp_path_factory.mktemp("mixtral")
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("method", ["draft-model", "eagle", "lookahead"])
def test_drafts_change_no_answer(mixtral, method, tmp_path):
    """EAGLE asks the last layer for every token's output."""
    model, folder = mixtral
    if method == "eagle":
        fit(folder, tmp_path, PROMPTS[:2], eagle_epochs=1, medusa_epochs=1, new_tokens=8)
    drafter = {"draft-model": str(folder), "eagle": str(tmp_path / method)}.get(method)
    settings = {"speculation": method, "draft_model": drafter, "adaptive_speculation": False}
    completions = Engine(folder, device="cpu", **settings).generate_all(
        [(prompt, OPTIONS) for prompt in PROMPTS[:3]]
    )
    for prompt, completion in zip(PROMPTS, completions, strict=False):
        parity.assert_greedy_match(model, prompt, completion)
        assert completion.metrics.num_draft_tokens > 0


@pytest.mark.parametrize(
    "change",
    [
        {"num_experts_per_tok": 129},
        {"num_local_experts": 4, "num_experts": 16},
        {"mlp_only_layers": [24]},
        {"mlp_only_layers": 1},
        {"decoder_sparse_step": 0},
        {"hidden_act": "gelu"},
        {"layer_types": ["full_attention"] * 24, "use_sliding_window": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_key_is_refused_by_name(change):
    with pytest.raises(StartupError, match=f"{next(iter(change))} = "):
        read_spec(Config({"model_type": "qwen3_moe", **change}))


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "glm", "glm4"])
def test_omitted_keys_mean_what_they_do_to_transformers(model_type):
    written = json.loads(AutoConfig.for_model(model_type).to_json_string())
    bare, full = (vars(read_spec(Config(it))[1]) for it in ({"model_type": model_type}, written))
    ropes = [spec.pop("layer_ropes")[0].frequencies for spec in (bare, full)]
    assert bare == full and torch.equal(*ropes)


def test_warm_up_runs_the_experts_both_with_and_without_adapters(tmp_path, monkeypatch):
    tiny_model("mixtral", **TINY_MIXTRAL).save_pretrained(tmp_path)
    engine = Engine(tmp_path, device="cpu", adapters=True, max_batch_tokens=32)
    project, seen = GroupedLinear.project, set()

    def record(layer, x, routing, adapt, **options):
        seen.add((len(routing.experts), bool(adapt)))
        return project(layer, x, routing, adapt, **options)

    monkeypatch.setattr(GroupedLinear, "project", record)
    engine._call(engine.runner.warm_up)
    assert seen >= {(tokens, adapts) for tokens in (1, 2, 16, 32) for adapts in (False, True)}
