"""Each drafter under the real planner: on a GPU if there is one, where its stages are graphs."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_worker.speculation.choices import read_tree
from gpu_worker.speculation.lookahead import Shape, lay_out
from octavo_api.runtime.process import StartupError
from tests.support import parity
from tests.support.checkpoints import TINY_GEMMA2, save_tiny, tiny_model
from tests.support.draft_heads import fit
from tests.support.draft_modules import eagle_logits, load_eagle, load_medusa, medusa_logits
from tests.support.drafters import (
    FEW_TOKENS,
    METHODS,
    PROMPTS,
    assert_same,
    make_drafters,
    num_accepted,
    varied_requests,
    without_drafts,
)
from tests.support.in_process import Engine

LONG = {"max_tokens": 40, "ignore_eos": True}
SMALL = {"tokens_per_block": 4, "kv_blocks": 60, "max_batch_tokens": 64, "max_batch_size": 6}


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    return make_drafters(tmp_path_factory.mktemp("drafters"))


@pytest.fixture(scope="module")
def engine_for(drafters):
    settings = SMALL | {"shared_prefix_attention": "always"}
    return cache(lambda method: Engine(drafters.base, **drafters.settings(method), **settings))


@pytest.fixture(scope="module")
def plain_answers(engine_for):
    return engine_for("ngram").generate_all(without_drafts(varied_requests().values()))


@pytest.mark.parametrize("method", METHODS)
def test_drafts_change_no_answer_in_a_crowded_pool(engine_for, plain_answers, method):
    engine, requests = engine_for(method), varied_requests()
    before = engine.planner.num_preemptions
    answers = engine.generate_all(list(requests.values()))
    assert engine.planner.num_preemptions > before
    for name, drafted, plain in zip(requests, answers, plain_answers, strict=True):
        assert_same(drafted, plain, name)
    assert num_accepted(*answers) > 20 and not num_accepted(*plain_answers)


@pytest.mark.parametrize("method", METHODS)
def test_an_ending_or_a_block_edge_may_fall_inside_an_accepted_run(engine_for, method):
    engine, prompt = engine_for(method), PROMPTS[2]
    options = LONG | ({"logit_bias": FEW_TOKENS} if method in ("ngram", "lookahead") else {})
    whole = engine.generate(prompt, **options, max_draft_tokens=0).token_ids
    num_inside = 0
    for end in (6, 11, 16, 21, 38):
        word = [*prompt, *whole[:end]][-32:]
        cut, stopped = engine.generate_all(
            [(prompt, options | {"max_tokens": end}), (prompt, options | {"stop_words": [word]})]
        )
        assert (cut.token_ids, cut.finish_reason) == (whole[:end], "length")
        assert (stopped.token_ids, stopped.finish_reason) == (whole[:end], "stop")
        metrics = stopped.metrics
        num_steps = metrics.num_accepted_draft_tokens / ((metrics.tokens_per_step - 1) or 1)
        num_inside += round(num_steps * metrics.tokens_per_step) > end
    assert num_inside
    # The blocks that those runs wrote, and closed up, now serve as a prefix.
    later = engine.generate(prompt + whole[:37], **options | {"max_tokens": 3})
    assert later.token_ids == whole[37:] and later.usage.num_cached_tokens >= len(prompt) + 32


@pytest.mark.parametrize("method", ["ngram", "lookahead"])
def test_a_rejected_draft_that_overflows_spoils_no_answer_and_no_block(drafters, tmp_path, method):
    """Lookahead drafts token 0 from the empty places of its pool."""
    model = tiny_model(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[0] = torch.nan
    model.save_pretrained(tmp_path)
    engine, prompt = Engine(tmp_path, **drafters.settings(method), **SMALL), [40, 41, 42] * 3
    options = {"max_tokens": 16, "logit_bias": FEW_TOKENS}
    (plain,) = engine.generate_all(without_drafts([(prompt, options)]))
    whole = plain.token_ids
    assert (
        engine.generate(prompt, **options, draft_token_ids=[*whole[:3], 0, 0]).token_ids
        == whole[:4]
    )
    assert_same(engine.generate(prompt, **options), plain)
    later = engine.generate(prompt + whole[:12], **options | {"max_tokens": 4})
    assert later.token_ids == whole[12:] and later.usage.num_cached_tokens >= 20


def trees_of(engine, prompt, max_tokens=60, after_drafting=lambda sequence: None):
    """Each step's known tokens, and its drafts as paths of tokens."""
    trees, tables = [], engine.runner._tables

    def note(step):
        for sequence, count in step.drafts.items():
            token_ids, parents = (
                it[sequence.slot].tolist() for it in (tables.trees.token_ids, tables.trees.parents)
            )
            paths = [()]
            for node in range(1, count + 1):
                paths.append((*paths[parents[node]], token_ids[node]))
            trees.append((sequence.token_ids.tolist(), paths[1:]))
            after_drafting(sequence)

    engine.generate_all([(prompt, {"max_tokens": max_tokens, "ignore_eos": True})], note)
    assert len(trees) > 5
    return trees


def lockstep(drafters, method, **settings):
    sizes = {"pipeline_depth": 1, "max_batch_tokens": 40, "tokens_per_block": 4}
    return Engine(drafters.base, **drafters.settings(method) | sizes | settings)


CHOICES = [[0, 0, 0], [0, 1], [1, 0, 2], [2]]


def assert_ranks(trees, logits_after):
    ranks = read_tree("", json.dumps(CHOICES), 4, None).paths[1:]
    for known, paths in trees:
        for path, own in zip(paths, ranks, strict=False):
            assert path[-1] == logits_after(known, path[:-1]).topk(3).indices[own[-1]]


def test_medusa_drafts_what_its_heads_rank(drafters):
    medusa = load_medusa(drafters.folder / "medusa", drafters.model)
    trees = trees_of(lockstep(drafters, "medusa", medusa_choices=json.dumps(CHOICES)), PROMPTS[4])
    assert_ranks(trees, lambda known, path: medusa_logits(drafters.model, medusa, known)[len(path)])


def test_eagle_drafts_what_its_layer_ranks_with_no_cache(drafters):
    eagle = load_eagle(drafters.folder / "eagle")
    trees = trees_of(lockstep(drafters, "eagle", eagle_choices=json.dumps(CHOICES)), PROMPTS[4])
    assert_ranks(trees, lambda known, path: eagle_logits(drafters.model, eagle, known, path))


def test_a_dynamic_tree_is_the_likeliest_of_what_its_levels_extend(drafters):
    eagle = load_eagle(drafters.folder / "eagle")
    sizes = {"eagle_dynamic_tree_max_top_k": 2, "eagle_dynamic_tree_depth": 4}
    engine = lockstep(drafters, "eagle-dynamic", **sizes, max_draft_tokens=9)
    trees = [tree for tree in trees_of(engine, PROMPTS[4]) if len(tree[1]) == 9]
    assert trees
    for known, paths in trees:
        scores, level = {(): 0.0}, [()]
        for _ in range(4):
            children = {}
            for path in level:
                best = eagle_logits(drafters.model, eagle, known, path).log_softmax(0).topk(2)
                for logprob, token_id in zip(*(it.tolist() for it in best), strict=True):
                    children[*path, token_id] = scores[path] + logprob
            scores |= children
            level = sorted(children, key=children.get)[-2:]
        assert paths == sorted(scores, key=scores.get, reverse=True)[1:10]


def test_a_wide_dynamic_tree_extends_no_more_nodes_than_a_tree_has(drafters):
    sizes = {"eagle_dynamic_tree_max_top_k": 64, "max_draft_tokens": 64, "max_batch_tokens": 128}
    engine = lockstep(drafters, "eagle-dynamic", **sizes)
    start = engine.generate(PROMPTS[0], max_tokens=6, max_draft_tokens=0).token_ids
    answer = engine.generate(PROMPTS[0], max_tokens=99, stop_words=[start])
    assert answer.token_ids == start and answer.metrics.num_draft_tokens >= 64


def test_eagle_reads_no_block_that_has_left_the_window(drafters):
    """Such a block may be another tenant's by then."""
    window, sizes = 4, {"tokens_per_block": 1, "eagle_choices": "[[0],[1]]"}
    clean, engine = (
        lockstep(drafters, "eagle", max_attention_window=str(window), **sizes) for _ in range(2)
    )
    tables, pool = engine.runner._tables.sequences, engine.runner.groups[0].pool

    def spoil(sequence):
        pool[tables.block_ids[0, sequence.slot, tables.num_computed[sequence.slot] - window]] = 1e3

    assert trees_of(clean, PROMPTS[0], 16) == trees_of(engine, PROMPTS[0], 16, spoil)


def test_a_model_that_drafts_for_itself_is_always_right(drafters, monkeypatch):
    """So its own KV is whole: after reading in chunks, after a rest, and in a cached prefix."""
    settings = {"draft_model": str(drafters.base), "max_batch_tokens": 32, "tokens_per_block": 4}
    engine = Engine(drafters.base, **drafters.settings("draft-model") | settings)
    policy, drafter, reads = engine.planner.drafts, engine.runner._drafter, []
    choose, read = policy.choose, drafter._read
    monkeypatch.setattr(policy, "choose", lambda s, n: choose(s, n) if s.number % 7 < 4 else [])
    monkeypatch.setattr(drafter, "_read", lambda *it: (reads.extend(it[2]), read(*it)))
    sampled = LONG | {"temperature": 1.0, "top_k": 30, "seed": 5}
    long = PROMPTS[5]
    for requests in ([(long, LONG), (PROMPTS[0], sampled)], [(long[:80] + PROMPTS[0], sampled)]):
        del reads[:]
        for answer in engine.generate_all(requests):
            assert num_accepted(answer) == answer.metrics.num_draft_tokens > 10
    assert max(reads) < 16


def test_lookaheads_window_finds_what_the_text_does_not_hold(drafters, tmp_path):
    """This model's next token depends only on its last, so the window's n-grams are all right."""
    model = tiny_model()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    model.save_pretrained(tmp_path)
    engine = Engine(tmp_path, **drafters.settings("lookahead"), lookahead_window_size=12)
    path = engine.generate([9], max_tokens=60, ignore_eos=True, max_draft_tokens=0).token_ids
    path = list(dict.fromkeys(path))
    # Each token of the path is in the prompt, and so starts a column, but none is followed rightly.
    prompt = [token for own in reversed(path[2:12]) for token in (own, 7)] + [9]
    options = {"max_tokens": len(path) + 40, "ignore_eos": True}
    counts = []

    def note(step):
        counts.extend(step.drafts.values())

    (answer,) = engine.generate_all([(prompt, options | {"lookahead": (11, 3, 3)})], note)
    assert answer.token_ids[: len(path)] == path and max(counts) == (11 + 3) * 2 - 1
    pool = engine.runner._drafter._pools[:-1, :-1].flatten(2).unflatten(2, (4, 2)).cpu()
    found = [(key, *pool[slot, key, way].tolist()) for slot, key, way in pool.any(3).nonzero()]
    with torch.no_grad():
        following = model(torch.arange(320)[:, None]).logits[:, 0].argmax(1).tolist()
    assert sum(following[a] == b and following[b] == c for a, b, c in found) > 5


def test_a_lookahead_window_is_a_chain_with_a_column_under_each_token():
    parents, places, feet = lay_out(Shape(3, 3, 2), Shape(4, 4, 2))
    #                          candidate  level 0  level 1  candidate
    assert parents[:10].tolist() == [0, 0, 1, 0, 3, 0, 3, 4, 0, 8]
    assert places[:10].tolist() == [0, 12, 13, 1, 2, 4, 5, 6, 15, 16]
    assert feet[:3].tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("model_type", "overrides", "settings"),
    [
        ("gemma2", TINY_GEMMA2, {"speculation": "lookahead"}),
        ("llama", {}, {"speculation": "lookahead", "max_attention_window": "3", "sink_tokens": 2}),
        ("gpt2", {}, {"speculation": "ngram", "capacity_policy": "guaranteed-no-evict"}),
    ],
)
def test_other_models_and_windows_keep_their_answers(tmp_path, model_type, overrides, settings):
    save_tiny(tmp_path, model_type, **overrides)
    engine = Engine(tmp_path, **SMALL, adaptive_speculation=False, **settings)
    requests = [(prompt, LONG | {"logit_bias": FEW_TOKENS}) for prompt in PROMPTS[::2]]
    answers = engine.generate_all(requests)
    for drafted, plain in zip(answers, engine.generate_all(without_drafts(requests)), strict=True):
        assert_same(drafted, plain)
    assert num_accepted(*answers) > 20


def test_a_draft_model_of_another_shape_drafts_as_far_as_its_context_goes(drafters, tmp_path):
    save_tiny(tmp_path, "gpt2", vocab_size=300, n_positions=30)
    settings = drafters.settings("draft-model") | {"draft_model": str(tmp_path)}
    answer = Engine(drafters.base, **settings).generate(PROMPTS[1], **LONG)
    parity.assert_greedy_match(drafters.model, PROMPTS[1], answer)
    assert 0 < answer.metrics.num_draft_tokens <= 4 * 10


@pytest.mark.parametrize("prefix", ["", "medusa_heads."])
def test_the_other_published_layouts_load(drafters, tmp_path, prefix):
    recipe = {"medusa_layers": 2, "medusa_projection": "absent", "medusa_file": "medusa_lm_head.pt"}
    shape = {"bias": False, "qkv_bias": True, "num_key_value_heads": 3}
    fit(drafters.base, tmp_path, PROMPTS[:1], **recipe, eagle_config=shape, eagle_epochs=40)
    method = "eagle"
    if prefix:
        # As ModelOpt exports them: among the model's own weights.
        method, folder = "medusa", shutil.copytree(drafters.base, tmp_path / "whole")
        heads = torch.load(tmp_path / "medusa/medusa_lm_head.pt")
        tensors = load_file(folder / "model.safetensors")
        save_file(tensors | {prefix + k: v for k, v in heads.items()}, folder / "model.safetensors")
    for name, folder in {(method, tmp_path / ("whole" if prefix else method)), ("medusa", None)}:
        settings = drafters.settings(name) | {"draft_model": str(folder or tmp_path / name)}
        answer = Engine(drafters.base, **settings).generate(PROMPTS[0], **LONG)
        parity.assert_greedy_match(drafters.model, PROMPTS[0], answer)
        assert num_accepted(answer) > 8


@pytest.mark.parametrize(
    ("method", "settings", "problem"),
    [
        ("medusa", {"draft_model": None}, "--speculation medusa needs --draft-model"),
        ("off", {"max_draft_tokens": 3}, "--max-draft-tokens needs --speculation"),
        ("ngram", {"draft_model": "x"}, "ngram has no use for --draft-model"),
        ("eagle", {"medusa_choices": "[[0]]"}, "eagle has no use for --medusa-choices"),
        ("eagle", {"eagle_dynamic_tree_depth": 2}, "needs --eagle-dynamic-tree"),
        ("eagle-dynamic", {"eagle_choices": "[[0]]"}, "not both"),
        ("medusa", {"medusa_choices": "[[0],[]]"}, "must be a list of paths"),
        ("medusa", {"medusa_choices": "[[true]]"}, "must be a list of paths"),
        ("medusa", {"medusa_choices": "[[0,0,0,0,0]]"}, "5 ranks, and there are 4 heads"),
        ("eagle", {"eagle_choices": str([[i, 0, 0] for i in range(50)])}, "has 150 nodes"),
        ("lookahead", {"lookahead_window_size": 70}, "makes 147 drafts"),
        ("lookahead", {"lookahead_ngram_size": 1, "lookahead_window_size": 2}, "window_size of 1"),
        ("draft-model", {"max_attention_window": "9"}, "needs a model with a full-attention"),
        ("mtp", {}, "no MTP layer is known for model type llama"),
        ("eagle-dynamic", {"max_batch_tokens": 3}, "4 nodes at once"),
    ],
)
def test_settings_that_cannot_work_are_refused(drafters, method, settings, problem):
    with pytest.raises(StartupError, match=problem):
        Engine(drafters.base, **drafters.settings(method) | settings)


class _Hostile:
    def __reduce__(self):
        return pytest.fail, ("the pickle was run",)


def test_checkpoints_that_cannot_work_are_refused(drafters, tmp_path):
    def refused(method, folder, problem):
        with pytest.raises(StartupError, match=f"--draft-model {folder}: .*{problem}"):
            Engine(drafters.base, **drafters.settings(method) | {"draft_model": str(folder)})

    refused("medusa", drafters.base, "no Medusa tensor")
    (tmp_path / "empty").mkdir()
    refused("medusa", tmp_path / "empty", "found no medusa_lm_head.safetensors")
    refused("eagle", drafters.base, "num_hidden_layers = 2")
    folder = shutil.copytree(drafters.folder / "eagle", tmp_path / "eagle")
    path = folder / "pytorch_model.bin"
    tensors = torch.load(path)
    for contents, problem in (
        (tensors | {"fc.weight": torch.ones(48, 48)}, r"fc.weight has shape \[48, 48\]"),
        ({"fc.weight": _Hostile()}, "as plain tensors"),
    ):
        torch.save(contents, path)
        refused("eagle", folder, problem)
    other = shutil.copytree(drafters.base, tmp_path / "other")
    (other / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    refused("draft-model", other, "vocabulary is not the served model's")
