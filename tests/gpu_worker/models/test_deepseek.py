"""DeepSeek V2, V3 and V3.2 against transformers, under the real planner."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Checkpoint
from gpu_worker.models.registry import read_spec
from octavo_api.runtime.process import StartupError
from octavo_kernels.mla import attend_expanded
from tests.support import parity
from tests.support.deepseek import KINDS, tiny_deepseek
from tests.support.drafters import FEW_TOKENS, assert_same, num_accepted
from tests.support.in_process import Engine
from tests.support.serving import random_prompts

_SIZES = {"tokens_per_block": 4, "kv_blocks": 32, "max_batch_tokens": 48, "max_batch_size": 6}
SMALL = _SIZES | {"device": "cpu"}
PROMPTS = random_prompts([1, 9, 16, 33, 100], 320)
OPTIONS = {"max_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(kind):
        model, folder = tiny_deepseek(kind), tmp_path_factory.mktemp(kind)
        model.save_pretrained(folder)
        return model, folder

    return save


def config_of(folder, **changes):
    return json.loads((folder / "config.json").read_text()) | changes


@pytest.mark.parametrize("kind", KINDS)
def test_batched_chunked_preempted_and_reused(saved, kind):
    model, folder = saved(kind)
    engine = Engine(folder, **SMALL)
    completions = engine.generate_all([(prompt, OPTIONS) for prompt in PROMPTS])
    assert engine.planner.num_preemptions > 0
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        parity.assert_greedy_match(model, prompt, completion, kind)
    # It leaves the cached prompt inside a block, which is then copied.
    related = PROMPTS[-1][:70] + PROMPTS[1]
    engine.generate(PROMPTS[-1], max_tokens=1)
    reused = engine.generate(related, **OPTIONS)
    assert reused.usage.num_cached_tokens == 70
    parity.assert_greedy_match(model, related, reused, kind)


def test_long_prefills_are_expanded_and_give_the_same_answers(tmp_path, monkeypatch):
    """On a CPU the expansion's PyTorch reference stands in for Hopper's kernels."""
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 128}
    model = tiny_deepseek("v2-lite", kv_lora_rank=64, max_position_embeddings=512, **sizes)
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("gpu_worker.batch.inputs.can_expand", lambda dtype, device: True)
    covered = []

    def attend(plain, rotary, cache, key_weight, value_weight, batch, scale, out):
        expanded, query_lens = batch.tiles.expanded, batch.query_starts.diff().tolist()
        runs = expanded.runs[: expanded.num_runs].tolist()
        for row, first in enumerate(expanded.first_runs[: len(query_lens)].tolist()):
            if first >= 0:
                starts = range(0, batch.context_lens[row], 128)
                assert runs[first : first + len(starts)] == [[row, start] for start in starts]
                tiles = sorted(query for own, query, *_ in expanded.tiles.tolist() if own == row)
                assert tiles == list(range(0, query_lens[row], 128))
                assert row not in batch.tiles.prefill[:, 0]
                # Hopper's absorbed kernel leaves these rows unwritten.
                out[batch.query_starts[row] : batch.query_starts[row + 1]] = torch.nan
                covered.append((query_lens[row], int(batch.context_lens[row])))
        attend_expanded(plain, rotary, cache, key_weight, value_weight, batch, scale, out)

    monkeypatch.setattr("gpu_worker.layers.latent_attention.attend_expanded", attend)
    engine = Engine(tmp_path, device="cpu", kv_blocks=64, max_batch_tokens=256)
    prompts = random_prompts([150, 20, 70], 320)
    completions = engine.generate_all([(prompt, OPTIONS) for prompt in prompts])
    prompts.append(prompts[0] + prompts[2])
    completions.append(engine.generate(prompts[-1], **OPTIONS))
    assert set(covered) == {(150, 150), (70, 70), (70, 220)}
    for prompt, completion in zip(prompts, completions, strict=True):
        parity.assert_greedy_match(model, prompt, completion, "expanded")


def test_the_indexers_selection_changes_the_answer(saved):
    sparse, dense = saved("v3.2")[0], tiny_deepseek("v3.2", index_topk=2048)
    ours, theirs = (parity.teacher_forced(it, PROMPTS[-1], [0]) for it in (sparse, dense))
    assert (ours - theirs).abs().max() > 0.1


@pytest.mark.parametrize(
    ("kind", "method"), [("v2-lite", "ngram"), ("v3.2", "ngram"), ("v2-lite", "draft-model")]
)
def test_chains_of_drafts_change_no_answer(saved, kind, method):
    folder = saved(kind)[1]
    own, options = {}, OPTIONS | {"logit_bias": FEW_TOKENS}
    if method == "draft-model":
        own, options = {"draft_model": str(folder), "adaptive_speculation": False}, OPTIONS
    engine = Engine(folder, speculation=method, **own, **SMALL)
    drafted, plain = (
        engine.generate_all([(prompt, options | more) for prompt in PROMPTS])
        for more in ({}, {"max_draft_tokens": 0})
    )
    assert num_accepted(*drafted) > 10 and not num_accepted(*plain)
    for one, other in zip(drafted, plain, strict=True):
        assert_same(one, other)


def test_the_triton_path_on_a_gpu_or_in_the_interpreter(tmp_path, monkeypatch):
    if not torch.cuda.is_available():
        pytest.importorskip("triton", minversion="3.9")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    model = tiny_deepseek("v3.2", num_hidden_layers=1, mlp_layer_types=["sparse"], index_topk=4)
    model.save_pretrained(tmp_path)
    prompt = PROMPTS[1][:6]
    completion = Engine(tmp_path, **_SIZES).generate(prompt, **OPTIONS | {"max_tokens": 2})
    parity.assert_greedy_match(model, prompt, completion)


def test_a_published_files_prediction_layer_is_passed_over(saved, tmp_path, caplog):
    """Its config has the older spelling of YaRN too."""
    model, folder = saved("v3")
    tensors = load_file(folder / "model.safetensors")
    extra = {k.replace(".2.", ".3.", 1): v.clone() for k, v in tensors.items() if "layers.2." in k}
    extra["model.layers.3.eh_proj.weight"] = torch.zeros(48, 96)
    save_file(tensors | extra, tmp_path / "model.safetensors")
    config = config_of(folder, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta")}
    config |= {"rope_scaling": {"type": rope.pop("rope_type")} | rope}
    for count in (1, 0):
        (tmp_path / "config.json").write_text(
            json.dumps(config | {"num_nextn_predict_layers": count})
        )
        completion = Engine(tmp_path, **SMALL).generate(PROMPTS[3], max_tokens=2)
        parity.assert_greedy_match(model, PROMPTS[3], completion)
        assert ("answers may be wrong" in caplog.text) == (count == 0)


def test_the_choice_bias_keeps_its_precision_in_bfloat16(saved):
    model, folder = saved("v3")
    weights = Checkpoint([folder / "model.safetensors"], torch.device("cpu"), torch.bfloat16)
    loaded = read_spec(Config(config_of(folder)))[1].load(weights)
    expected = model.model.layers[1].mlp.gate.e_score_correction_bias
    assert torch.equal(loaded._layers[1].mlp._router._choice_bias, expected)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("v2", "norm_topk_prob", True),
        ("v2", "scoring_func", "sigmoid"),
        ("v2", "topk_method", "noaux_tc"),
        ("v2", "rope_interleave", False),
        ("v2", "moe_layer_freq", 2),
        ("v3", "num_key_value_heads", 2),
        ("v3", "mlp_bias", True),
        ("v3", "n_group", 12),
        ("v3", "topk_group", 5),
        ("v3", "num_experts_per_tok", 7),
        ("v3.2", "q_lora_rank", None),
        ("v3.2", "index_head_dim", 4),
        ("v3.2", "layer_types", ["full_attention"] * 3),
        ("v3.2", "mlp_layer_types", ["sparse"]),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(saved, kind, key, value):
    with pytest.raises(StartupError, match=f"config.json: {key} = "):
        read_spec(Config(config_of(saved(kind)[1], **{key: value})))
