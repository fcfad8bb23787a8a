"""MTP layers and EAGLE-3 heads draft what a plain statement of each does, and leak nothing."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import modeling_layers

from gpu_worker.startup import sizing
from octavo_api.runtime.process import StartupError
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints
from tests.gpu_worker.runner.test_graphs import replayed, with_graphs  # noqa: F401
from tests.gpu_worker.speculation.test_speculation import CHOICES, assert_ranks, trees_of
from tests.support import families, parity
from tests.support.checkpoints import tiny_model
from tests.support.draft_layers import EAGLE3_LAYOUTS, MTP_MODELS, Eagle3, Mtp
from tests.support.drafters import (
    PROMPTS,
    assert_same,
    byte_tokenizer,
    num_accepted,
    varied_requests,
    without_drafts,
)
from tests.support.in_process import Engine
from tests.support.quantized import write_fp8_blocks

ALWAYS = {"adaptive_speculation": False, "tokens_per_block": 4, "max_batch_size": 6}
LOCKSTEP = ALWAYS | {"pipeline_depth": 1, "max_batch_tokens": 24}
# At this temperature, the noise that the layer shares with the model decides most picks.
HOT = {"temperature": 4.0, "seed": 1, "max_tokens": 14, "ignore_eos": True}


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    return cache(lambda name: Mtp(MTP_MODELS[name](), tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("base"), tiny_model(num_hidden_layers=8)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder, model


@pytest.fixture
def engine_for(mtp, base, tmp_path_factory):
    def start(name, **settings):
        if name in MTP_MODELS:
            return Engine(mtp(name).folder, speculation="mtp", **settings)
        torch.manual_seed(0)
        folder = Eagle3(base[1], name).save(tmp_path_factory.mktemp("head") / "eagle")
        return Engine(base[0], speculation="eagle", draft_model=str(folder), **settings)

    return start


def drafted(engine, prompt):
    """Returns the answer, and for each step its known tokens, its drafts and each pass's logits."""
    drafter, steps, logits = engine.runner._drafter, [], []
    extend, token_ids = drafter._extend, engine.runner._tables.trees.token_ids

    def note(step):
        for sequence, count in step.drafts.items():
            drafts = token_ids[sequence.slot, 1 : count + 1].tolist()
            steps.append((sequence.token_ids.tolist(), drafts, torch.cat(logits)))
        logits.clear()

    drafter._extend = lambda *it: logits.append(extend(*it)) or logits[-1]
    (answer,) = engine.generate_all([(prompt, HOT)], note)
    del drafter._extend
    assert steps
    return answer, steps


@pytest.mark.parametrize("name", MTP_MODELS)
def test_an_mtp_layer_drafts_what_transformers_layers_give_with_no_cache(mtp, engine_for, name):
    answer, steps = drafted(engine_for(name, **LOCKSTEP), PROMPTS[3])
    for known, drafts, logits in steps:
        expected = [mtp(name).logits(known, drafts[:depth]) for depth in range(len(drafts))]
        torch.testing.assert_close(logits, torch.stack(expected), atol=1e-3, rtol=0)
    assert 0 < num_accepted(answer) < answer.metrics.num_draft_tokens
    assert parity.logprob_errors(mtp(name).model, PROMPTS[3], answer).max() < 1e-3


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe"])
def test_transformers_reads_the_same_tensors_as_an_mtp_layer(mtp, name, monkeypatch):
    if not hasattr(modeling_layers, "MtpModel"):
        pytest.skip("this version of transformers has no MTP")
    model, tokens = mtp(name).model, torch.tensor([PROMPTS[1]])
    # It knows the layer only by its number in the published models.
    monkeypatch.setattr(model, "_keys_to_ignore_on_load_unexpected", [r"layers\.2\."])
    theirs = modeling_layers.MtpModel.from_pretrained(model)
    with torch.no_grad():
        states = model.model(tokens[:, :-1]).last_hidden_state
        positions = torch.arange(states.shape[1])[None]
        _, logits, _ = theirs(tokens[:, 1:], states, None, positions, None)
    torch.testing.assert_close(logits[0, 0], mtp(name).logits(PROMPTS[1]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", EAGLE3_LAYOUTS)
def test_eagle3_drafts_what_its_layer_ranks_with_no_cache(base, tmp_path, layout):
    head = Eagle3(base[1], layout)
    own = {"draft_model": str(head.save(tmp_path / "head")), "eagle_choices": json.dumps(CHOICES)}
    engine = Engine(base[0], speculation="eagle", **LOCKSTEP | own)
    assert_ranks(trees_of(engine, PROMPTS[3], 9), head.logits)


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3", "authors"])
def test_drafts_change_no_answer_in_padded_steps(engine_for, replayed, name):  # noqa: F811
    engine = with_graphs(engine_for(name, **ALWAYS, kv_blocks=50, max_batch_tokens=64))
    requests = varied_requests()
    kept = ("greedy", "few tokens", "sampled", "bad words", "grammar")
    sent = [(prompt, own | {"max_tokens": 16}) for prompt, own in map(requests.get, kept)]
    sent.append((PROMPTS[5], HOT))
    answers = engine.generate_all(sent)
    for ours, plain in zip(answers, engine.generate_all(without_drafts(sent)), strict=True):
        assert_same(ours, plain)
    assert num_accepted(*answers) > 0
    assert any(getattr(key, "attention", [0] * 6)[5] for key in replayed), "no step had packs"


@pytest.mark.parametrize("name", ["deepseek_v3", "authors"])
def test_drafts_after_a_shared_prefix_show_nothing_of_what_followed_it_before(engine_for, name):
    prefix, runs = PROMPTS[3][:32], []
    for secret in (50, 60):
        engine = engine_for(name, **LOCKSTEP)
        engine.generate([*prefix, secret, secret], max_tokens=1)
        answer, steps = drafted(engine, [*prefix, 70, 71])
        assert answer.usage.num_cached_tokens == len(prefix)
        runs.append(torch.cat([logits for _, _, logits in steps]))
    # Rounding depends on which tokens share an expert's matmul.
    torch.testing.assert_close(*runs, atol=2e-5, rtol=0)


def test_an_mtp_layer_reads_nothing_beside_a_block_that_came_from_the_host(engine_for):
    engine = engine_for("deepseek_v3", **LOCKSTEP, kv_host_bytes=1 << 20)
    engine.generate(PROMPTS[3], max_tokens=1)
    blocks = engine.runner._tables.sequences.block_ids[0, 0, :3].tolist()
    ids = {"block_ids": pack_ints(blocks), "host_block_ids": pack_ints(range(3))}
    for is_offload in (True, False):
        engine._replica.mover.start(worker_pb2.Transfer(is_offload=is_offload, **ids)).result()
    with torch.inference_mode():
        engine.runner._drafter._group.pool[blocks] = torch.nan
    answer, steps = drafted(engine, PROMPTS[3])
    assert answer.usage.num_cached_tokens >= 32
    assert all(logits.isfinite().all() for _, _, logits in steps) and num_accepted(answer)


def test_auto_drafts_with_the_checkpoints_layer_and_keeps_every_block_hash(mtp):
    engine, plain = (
        Engine(mtp("qwen3_5").folder, speculation=it, **ALWAYS) for it in ("auto", "off")
    )
    assert num_accepted(engine.generate(PROMPTS[1], **HOT)) > 3
    ours, theirs = engine._replica.info, plain._replica.info
    assert (ours.model_digest, ours.cache_groups) == (theirs.model_digest, theirs.cache_groups)


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit(load_file(path)), path, {"format": "pt"})


@pytest.mark.parametrize("stored", ["quantised", "plain", "damaged", "absent"])
def test_a_quantised_checkpoints_layer_loads_or_gives_no_drafts(tmp_path, stored):
    layers = ["linear_attention", "full_attention", "full_attention"]
    sizes = {"layer_types": layers, "linear_num_value_heads": 16}
    Mtp(families.qwen3_5("qwen3_5_text", **sizes), tmp_path)
    own = {k: v for k, v in load_file(tmp_path / "model.safetensors").items() if "mtp." in k}
    write_fp8_blocks(tmp_path)
    if stored != "quantised":
        own = {"plain": own, "damaged": own | {"mtp.fc.weight": torch.ones(4)}, "absent": {}}[
            stored
        ]
        edit_tensors(tmp_path, lambda it: {k: v for k, v in it.items() if "mtp." not in k} | own)
    answer = Engine(tmp_path, speculation="auto", **ALWAYS).generate(PROMPTS[0][:2], **HOT)
    assert (num_accepted(answer) > 2) == (stored in ("quantised", "plain"))
    if stored == "absent":
        with pytest.raises(StartupError, match=r"--speculation mtp: .*no tensor mtp"):
            Engine(tmp_path, speculation="mtp")


def test_auto_leaves_out_a_layer_that_the_memory_has_no_room_for(tmp_path, monkeypatch):
    Mtp(MTP_MODELS["glm4_moe"](), tmp_path)
    (group,) = Engine(tmp_path).runner.groups
    monkeypatch.setattr(sizing, "free_memory", lambda: group.pool.nbytes)
    answer = Engine(tmp_path, speculation="auto").generate(PROMPTS[0], **HOT, min_draft_tokens=2)
    assert answer.metrics.num_draft_tokens
    with pytest.raises(StartupError, match="the KV pool does not fit"):
        Engine(tmp_path, speculation="mtp")


@pytest.mark.parametrize(
    ("values", "tensors", "problem"),
    [
        (
            {"eagle_aux_hidden_state_layer_ids": [2, 4, 8]},
            {},
            r"layers \[2, 4, 8\], of the model's 8",
        ),
        ({"eagle_aux_hidden_state_layer_ids": "2,4,5"}, {}, "expected a list of layer numbers"),
        ({"speculators_model_type": "dflash"}, {}, "speculators_model_type = 'dflash'"),
        ({}, {"d2t": torch.full((6,), 318)}, "d2t has ids outside the model's 320"),
        ({}, {"mask_hidden": torch.ones(4)}, "mask_hidden is no part of an EAGLE-3 head"),
    ],
)
def test_an_eagle3_head_that_cannot_work_is_refused(base, tmp_path, values, tensors, problem):
    folder = Eagle3(base[1], "speculators").save(tmp_path / "head")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | values))
    edit_tensors(folder, lambda it: it | tensors)
    with pytest.raises(StartupError, match=problem):
        Engine(base[0], speculation="eagle", draft_model=str(folder))
