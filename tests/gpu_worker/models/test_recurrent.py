"""Mamba and RecurrentGemma give transformers' answers, however their slots are used."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_worker.batch.errors import BadStepError
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Checkpoint
from gpu_worker.models.base import StateShape
from gpu_worker.models.registry import read_spec
from gpu_worker.runner.model_states import recurrent
from gpu_worker.startup import host_budget, sizing
from octavo_api.runtime.process import StartupError
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints
from tests.support import formulas, parity
from tests.support.checkpoints import WINDOW, save_tiny
from tests.support.in_process import Engine
from tests.support.recurrent import TINY_RECURRENT, VOCAB_SIZE, recurrent_model
from tests.support.serving import random_prompts

PROMPTS = random_prompts([1, 2, 3, 17, 33, 70], VOCAB_SIZE)
OPTIONS = {"max_tokens": 8, "ignore_eos": True}


@dataclass(frozen=True)
class Saved:
    folder: Path
    model: torch.nn.Module

    def check(self, engine, prompts=PROMPTS, after_launch=lambda step: None, **options):
        completions = engine.generate_all([(it, OPTIONS | options) for it in prompts], after_launch)
        for prompt, completion in zip(prompts, completions, strict=True):
            parity.assert_greedy_match(self.model, prompt, completion)
        return completions


def save(folder, model_type, **overrides):
    model = recurrent_model(model_type, **overrides)
    model.save_pretrained(folder)
    return Saved(folder, model)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return {kind: save(tmp_path_factory.mktemp(kind), kind) for kind in TINY_RECURRENT}


@pytest.fixture(params=TINY_RECURRENT)
def saved(request, both):
    return both[request.param]


def spoiled(folder, **settings):
    engine = Engine(folder, **{"max_batch_size": 8} | settings)
    with torch.inference_mode():
        for pool in engine.runner.slot_pools:
            pool.fill_(torch.nan)
        engine.runner.listed_groups[-1].pool.fill_(0xFF)
    return engine


@pytest.mark.parametrize("max_batch_tokens", [2, 19])
def test_chunks_and_decodes_share_steps_in_slots_that_held_nan(saved, max_batch_tokens):
    engine, steps = spoiled(saved.folder, max_batch_size=4, max_batch_tokens=max_batch_tokens), []
    saved.check(engine, after_launch=steps.append)
    assert any(0 < len(step.prefill_rows) < len(step.scheduled_tokens) for step in steps)


def test_preempted_requests_rebuild_their_state(saved):
    engine = spoiled(saved.folder, kv_blocks=8, max_batch_tokens=32)
    saved.check(engine, random_prompts([14] * 6, VOCAB_SIZE), max_tokens=30)
    assert engine.planner.num_preemptions > 0


def test_a_prompt_that_comes_again_continues_from_its_snapshot(saved):
    engine = spoiled(saved.folder)
    first, second = (saved.check(engine, PROMPTS[-1:])[0] for _ in range(2))
    assert (first.usage.num_cached_tokens, second.usage.num_cached_tokens) == (0, 48)
    assert second.token_ids == first.token_ids


def test_a_next_turn_continues_from_near_the_end_of_the_last_output(saved):
    engine, prompt = spoiled(saved.folder), PROMPTS[4]
    (answer,) = saved.check(engine, [prompt], max_tokens=90)
    (turn,) = saved.check(engine, [[*prompt, *answer.token_ids, *PROMPTS[3]]])
    assert turn.usage.num_cached_tokens == 112


def test_prompts_that_arrive_together_share_the_state_where_they_fork(saved):
    shared, *tails = random_prompts([40, 90, 90, 90, 90], VOCAB_SIZE)
    completions = saved.check(spoiled(saved.folder), [[*shared, *tail] for tail in tails])
    assert [it.usage.num_cached_tokens for it in completions] == [0, 0, 32, 32]


@pytest.mark.parametrize(
    ("field", "column"),
    [
        ("state_saves", [0]),
        ("state_saves", [0, 2]),
        ("state_restores", [0, 8]),
        ("state_restores", [-1, 0]),
    ],
)
def test_a_step_that_names_no_real_snapshot_is_refused(both, field, column):
    runner = spoiled(both["mamba"].folder, state_snapshots=2).runner
    zero = pack_ints([0])
    step = worker_pb2.StepRequest(
        step_number=1,
        slots=zero,
        num_tokens=pack_ints([1]),
        new_sequences=[worker_pb2.NewSequence(token_ids=zero, top_p=1)],
        block_appends=[worker_pb2.BlockAppends(slots=zero, indices=zero, block_ids=zero)],
        **{field: pack_ints(column)},
    )
    with pytest.raises(BadStepError, match=field):
        runner.launch(step)


def test_several_samples_each_have_their_own_state(saved):
    options = OPTIONS | {"num_sequences": 3, "temperature": 1.0, "seed": 5}
    samples = spoiled(saved.folder).generate(PROMPTS[4], **options).sequences
    assert len({tuple(sample.token_ids) for sample in samples}) == 3
    for sample in samples:
        expected = parity.teacher_forced(saved.model, PROMPTS[4], sample.token_ids)
        formulas.assert_close(sample.logprobs, parity.chosen(expected, sample.token_ids).tolist())


def test_prompt_scores_across_chunks_and_virtual_tokens(saved):
    table = np.random.default_rng(0).normal(size=(2, 48)).astype(np.float32)
    prompt, virtual = PROMPTS[4], [VOCAB_SIZE + 1, 7, VOCAB_SIZE, 9]
    requests = [(prompt, {"prompt_logprobs": True}), (virtual, {"embedding_table": table})]
    engine = spoiled(saved.folder, max_batch_tokens=16)
    scored, tuned = engine.generate_all([(p, OPTIONS | options) for p, options in requests])
    expected = parity.chosen(parity.teacher_forced(saved.model, prompt[:1], prompt[1:]), prompt[1:])
    formulas.assert_close(scored.prompt_logprobs, expected.tolist())
    logits = formulas.output_logits(saved.model, virtual, tuned.token_ids, embedding_table=table)
    expected = parity.chosen(logits.log_softmax(1), tuned.token_ids)
    formulas.assert_close(tuned.logprobs, expected.tolist())


def test_beams_are_transformers_with_slots_or_blocks_to_spare_or_not(saved):
    prompts = [PROMPTS[3], PROMPTS[2], PROMPTS[3][:13]]
    options = {"beam_width": 4, "max_tokens": 8, "min_tokens": 8}
    expected = [formulas.their_beams(saved.model, it, options, use_cache=False) for it in prompts]
    requests = [(it, options) for it in prompts]

    def search(**settings):
        engine, steps = spoiled(saved.folder, **settings), []
        completions = engine.generate_all(requests, steps.append)
        for completion, beams in zip(completions, expected, strict=True):
            formulas.assert_beams(completion, beams)
        assert any(step.state_copies for step in steps)
        return sum(
            sum(step.scheduled_tokens.values()) for step in steps
        ), engine.planner.num_preemptions

    least_tokens = sum(map(len, prompts)) + len(prompts) * 4 * 7
    assert search(max_batch_size=12) == (least_tokens, 0)
    # Forks wait for the next step's tokens, for a slot, and for blocks.
    assert search(max_batch_size=12, max_batch_tokens=3) == (least_tokens, 0)
    assert search(max_batch_size=3)[0] > least_tokens
    assert search(max_batch_size=12, kv_blocks=14, tokens_per_block=4)[1] > 0


def test_a_copy_reads_every_slot_before_it_writes_any(monkeypatch):
    monkeypatch.setattr(recurrent, "_MAX_COPY_BYTES", 100)
    limits = SimpleNamespace(max_batch_size=4, num_state_snapshots=1, tokens_per_block=16)
    own = recurrent.RecurrentState(
        [StateShape((5, 4), True)], limits, torch.float16, torch.device("cpu")
    )
    before = own.slot_pools[0].normal_().clone()
    own.copy(np.array([[0, 1], [1, 2], [3, 0]], np.int32))
    assert torch.equal(own.slot_pools[0], before[[3, 0, 1, 3]])


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("mamba", {"use_bias": True, "use_conv_bias": False, "conv_kernel": 2, "expand": 3}),
        ("mamba", {"time_step_rank": 5, "residual_in_fp32": False, "tie_word_embeddings": False}),
        ("mamba", {"intermediate_size": 40, "layer_norm_epsilon": 0.1}),
        (
            "recurrent_gemma",
            {"block_types": ["attention", "recurrent"], "num_hidden_layers": 3, "conv1d_width": 6},
        ),
        (
            "recurrent_gemma",
            {"attention_bias": True, "num_key_value_heads": 3, "tie_word_embeddings": True},
        ),
        ("recurrent_gemma", {"partial_rotary_factor": 0.25, "rope_theta": 50.0, "head_dim": 8}),
    ],
)
def test_config_keys_are_honoured(tmp_path, model_type, overrides, caplog):
    save(tmp_path, model_type, **overrides).check(spoiled(tmp_path), PROMPTS[4:5])
    assert "no use for" not in caplog.text


def test_mambas_rates_keep_their_precision_in_bfloat16(both):
    folder, mixer = both["mamba"].folder, both["mamba"].model.backbone.layers[0].mixer
    weights = Checkpoint([folder / "model.safetensors"], torch.device("cpu"), torch.bfloat16)
    spec = read_spec(Config(json.loads((folder / "config.json").read_text())))[1]
    scan = spec.load(weights)._layers[0]._scan
    assert torch.equal(scan.a, -mixer.A_log.exp().T)
    assert torch.equal(scan.d, mixer.D) and torch.equal(scan.time_step_bias, mixer.dt_proj.bias)


def test_mambas_embedding_may_have_its_authors_name(tmp_path):
    saved, path = save(tmp_path, "mamba"), tmp_path / "model.safetensors"
    tensors = {k.replace("embeddings", "embedding"): v.clone() for k, v in load_file(path).items()}
    save_file(tensors, path)
    saved.check(spoiled(tmp_path), PROMPTS[2:3])


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("mamba", "hidden_act", "relu"),
        ("mamba", "conv_kernel", 1),
        ("mamba", "time_step_rank", "wide"),
        ("recurrent_gemma", "block_types", ["recurrent"]),
        ("recurrent_gemma", "block_types", ["recurrent", "attention", "dense"]),
        ("recurrent_gemma", "lru_width", 2561),
        ("recurrent_gemma", "hidden_activation", "silu"),
        ("recurrent_gemma", "embeddings_scale_by_sqrt_dim", False),
        ("recurrent_gemma", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
    ],
)
def test_other_config_values_are_refused_by_name(model_type, key, value):
    with pytest.raises(StartupError, match=f"config.json: {key}"):
        read_spec(Config({"model_type": model_type, key: value}))


def test_the_window_counts_in_the_reference_and_can_be_narrowed(both, tmp_path):
    saved, narrow = (
        both["recurrent_gemma"],
        save(tmp_path, "recurrent_gemma", attention_window_size=9),
    )
    prompt = PROMPTS[-1]
    wide, own = (parity.teacher_forced(it.model, prompt[:1], prompt[1:]) for it in (saved, narrow))
    # They part at the first token that has one out of sight.
    assert int(((wide - own).abs().amax(1) > 1e-4).nonzero()[0]) == 9 < WINDOW
    narrow.check(spoiled(saved.folder, max_attention_window="9"), [prompt])


def test_streamed_weights_give_the_same_answers(saved):
    saved.check(spoiled(saved.folder, gpu_weights_percent=0.3), PROMPTS[3:5])


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mamba", {"quantization": "int8"}),
        ("recurrent_gemma", {"quantization": "int8"}),
        ("recurrent_gemma", {"kv_dtype": "int8"}),
        ("mamba", {"dtype": "bfloat16"}),
        ("recurrent_gemma", {"dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_rounded_answers_are_near(both, model_type, settings):
    saved = both[model_type]
    completion = spoiled(saved.folder, **settings).generate(PROMPTS[4], **OPTIONS)
    assert 1e-4 < parity.logprob_errors(saved.model, PROMPTS[4], completion).mean() < 0.05


@pytest.mark.parametrize(
    "settings",
    [
        {"speculation": "ngram"},
        {"speculation": "lookahead"},
    ],
    ids=str,
)
def test_what_state_rules_out_is_refused_at_start_up(saved, settings):
    flag = "--" + next(iter(settings)).replace("_", "-")
    with pytest.raises(StartupError, match=f"ForCausalLM cannot be served with .*{flag}"):
        Engine(saved.folder, **settings)


def test_mamba_has_no_cache_to_set_and_cannot_draft(both, tmp_path):
    folder = both["mamba"].folder
    with pytest.raises(StartupError, match="cannot be served with --kv-dtype"):
        Engine(folder, kv_dtype="int8")
    with pytest.raises(StartupError, match="cannot be served with --max-attention-window"):
        Engine(folder, max_attention_window="8")
    with pytest.raises(StartupError, match=r"--draft-model .* cannot be a draft model"):
        Engine(save_tiny(tmp_path), speculation="draft-model", draft_model=str(folder))


def test_the_context_has_a_default_and_may_be_longer(saved, caplog):
    settings = {"kv_blocks": None, "max_batch_size": 2}
    with caplog.at_level(logging.INFO):
        assert Engine(saved.folder, **settings).runner.limits.max_model_len == 32768
    assert "32768 tokens (the default; --max-model-len can go to 1048576)" in caplog.text
    engine = Engine(saved.folder, max_model_len=100_000, **settings)
    assert engine.runner.limits.max_model_len == 100_000


def test_snapshots_take_the_memory_that_kv_leaves_and_must_fit(both, tmp_path):
    def count(model_type, **settings):
        return len(Engine(both[model_type].folder, **settings).runner.listed_groups[-1].pool)

    assert count("mamba", kv_blocks=8) == 8
    assert count("recurrent_gemma", kv_blocks=4096, max_batch_size=4) == 4096 * 16 // 256
    assert count("recurrent_gemma", state_snapshots=3) == 3
    with pytest.raises(StartupError, match="--state-snapshots 4194304 does not fit"):
        count("mamba", state_snapshots=1 << 22, kv_blocks=None, kv_memory_fraction=0.001)
    with pytest.raises(StartupError, match="--state-snapshots needs a model with recurrent layers"):
        Engine(save_tiny(tmp_path), state_snapshots=3)


def test_the_states_memory_is_logged_and_must_fit(tmp_path, caplog, monkeypatch):
    config = {"model_type": "mamba", "hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | {"state_size": 1021}))
    settings = {"random_weights": True, "max_batch_size": 256}
    with caplog.at_level(logging.INFO):
        pools = Engine(tmp_path, **settings).runner.slot_pools
    assert sum(pool.nbytes for pool in pools) == 256 << 20
    assert "recurrent state: 256 slots of 1.00 MiB, 0.25 GiB" in caplog.text
    assert "KV pool:" not in caplog.text

    with monkeypatch.context() as patch:
        patch.setattr(sizing, "free_memory", lambda: 100 << 20)
        with pytest.raises(
            StartupError, match=r"state does not fit.*--max-batch-size to below 101"
        ):
            Engine(tmp_path, **settings)
        assert Engine(tmp_path, random_weights=True).runner.limits.max_batch_size == 50
    monkeypatch.setattr(host_budget, "memory_limit", lambda: (200 << 20, "container"))
    monkeypatch.setattr(host_budget.HostBudget, "check_settings", lambda self: None)
    with pytest.raises(StartupError, match=r"0.25 GiB for the recurrent state \(--max-batch-size"):
        Engine(tmp_path, **settings)
