"""What the suffix drafter guesses, whom it learns from, and what the policy makes of it."""

import random
import subprocess
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import octavo.bench
from octavo_kernels.runtime.tensors import MAX_NODES, SequenceTables, TreeTables
from octavo_kernels.speculation import place_guesses
from scheduler_service.batching import suffixes
from scheduler_service.batching.drafts import DraftLimits, DraftPolicy
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import Guess, StepPlan, StepResult
from scheduler_service.batching.step_times import StepLoad, StepSizes, StepTimes
from scheduler_service.batching.suffixes import OutputHistory, SuffixDrafter, SuffixMatch
from scheduler_service.bench import drafts as bench
from scheduler_service.kv.sequence_blocks import SequenceBlocks

# These are the sizes of Llama 3.1 8B, and of Qwen3-30B-A3B.
DENSE = StepSizes(kv_per_token=131072 / 15e9, free_tokens=256)
EXPERTS = replace(DENSE, all_experts=9.5, expert_share=8 / 128)
LIMITS = DraftLimits(max_step_picks=512, max_suffix_drafts=31, sizes=DENSE)
GPU_COSTS, CPU_COSTS = {4: 1.1, 31: 1.2}, {1: 1.3, 31: 5.0}


def sequence_of(prompt, output=(), **owner):
    token_ids = array("i", [*prompt, *output])
    sequence = Sequence(token_ids, len(prompt), 1 << 20, blocks=SequenceBlocks(**owner))
    sequence.max_drafts, sequence.num_computed = 127, len(token_ids) - 1
    return sequence


def guessed(token_ids, history=()):
    match = SuffixMatch()
    match.search(array("i", token_ids), array("i", history))
    return match.guess[:3].tolist(), match.length


def noise(count, seed=0):
    return random.Random(seed).choices(range(1000, 50_000), k=count)


@pytest.mark.parametrize(
    ("token_ids", "history", "expected"),
    [
        ([1, 2, 3, 7, 8, 9, 2, 3, 4, 0, 1, 2, 3], [], ([7, 8, 9], 3)),
        ([1, 5, 6, 2, 1, 5, 7, 3, 1, 5, 6, 4, 1, 8, 9, 1], [], ([5, 6, 4], 1)),
        ([4, 5, 4, 5], [], ([4, 5, 4], 2)),
        ([1, 2, 3], [], ([], 0)),
        ([2, 9, 1, 2], [1, 2, 6, 7, -1, 8], ([6, 7], 2)),
        ([1, 9, 8, 1], [1, 6, 7, 5, -1, 1, 6, 7, 5, -1], ([6, 7, 5], 1)),
        ([1, 2], [1, 2, -1], ([], 0)),
        ([1, 2], [1, -1, 2, 6, -1], ([6], 1)),
        ([*range(20, 60), 7, *[59, 8] * 5000, *range(20, 60)], [], ([7, 59, 8], 32)),
    ],
    ids=["longest", "commonest", "loop", "none", "earlier", "counted", "end", "apart", "common"],
)
def test_the_guess_is_the_commonest_continuation_of_the_longest_match(token_ids, history, expected):
    assert guessed(token_ids, history) == expected


@pytest.mark.parametrize("other", ["salt", "cache_salt", "adapter_digest"])
def test_an_output_is_guessed_only_for_the_same_tenant_salt_and_adapter(other):
    owner = {"salt": "acme", "cache_salt": "a", "adapter_digest": "1"}
    drafter = SuffixDrafter(31)
    drafter.remove(sequence_of([1, 2, 3], [4, 5, 6, 7], **owner))
    own, foreign = (sequence_of([9], [4, 5], **it) for it in (owner, owner | {other: ""}))
    prompted = sequence_of([9], [1], **owner)
    matches = drafter.update([own, foreign, prompted], 1, 1.0)
    assert [it.guess.tolist() for it in matches.values()] == [[6, 7], [], []]


def test_a_request_without_drafts_leaves_no_history():
    drafter, sequence = SuffixDrafter(31), sequence_of([1], [4, 5, 6])
    sequence.max_drafts = 0
    drafter.remove(sequence)
    assert not drafter.history.num_tokens


def test_history_is_bounded_and_one_tenant_cannot_push_out_the_others():
    history, output = OutputHistory(), array("i", range(100_000))

    def add(**owner):
        sequence = sequence_of([1], **owner)
        sequence.token_ids += output
        history.add(sequence)
        return sequence

    quiet = add(salt="quiet")
    for index in range(100):
        busy = add(salt="busy", cache_salt=str(index // 2))
    assert history.of(quiet) and len(history.of(busy)) == suffixes._MAX_HISTORY_TOKENS
    assert history.num_tokens < 1.2 * suffixes._MAX_TENANT_TOKENS
    for index in range(100):
        last = add(salt=str(index))
    assert history.num_tokens <= suffixes._MAX_TOTAL_TOKENS
    assert history.of(last) and not history.of(quiet)


def test_a_step_searches_for_few_of_a_large_batch_and_all_get_their_turn():
    drafter = SuffixDrafter(31)
    decodes = [sequence_of(noise(50, seed), [1]) for seed in range(256)]
    steps = [drafter.update(decodes, number, 0.01) for number in range(1, 60)]
    assert max(map(len, steps)) <= 6 and set().union(*steps) == set(decodes)


def drafts_for(limits, num_sequences, context_tokens, match_tokens):
    """Returns the mean number of drafts when each sequence has just quoted so many tokens."""
    policy, passage = DraftPolicy(limits), noise(100)
    decodes = [sequence_of(passage, [1, *passage[:match_tokens]]) for _ in range(num_sequences)]
    for sequence in decodes:
        sequence.num_computed = context_tokens
    step = StepPlan(1, [], scheduled_tokens=dict.fromkeys(decodes, 1))
    # A slow step leaves time to search for every sequence.
    policy.observe(step, StepResult(1, [], [context_tokens] * num_sequences, [], [], [], 10.0))
    return sum(it.num_drafts for it in policy.choose(step, 8192)) / num_sequences


def test_a_longer_match_gets_more_drafts():
    counts = [drafts_for(LIMITS, 16, 500, length) for length in (0, 2, 8, 32)]
    assert counts == sorted(set(counts)) and not counts[0]


def test_a_full_batch_drafts_on_weaker_matches_when_contexts_are_long():
    assert drafts_for(LIMITS, 256, 100, 1) == 0
    assert drafts_for(LIMITS, 256, 4000, 1) == 1


def test_fewer_tokens_are_drafted_where_each_reads_more_experts():
    with_experts = replace(LIMITS, sizes=EXPERTS)
    assert drafts_for(with_experts, 1, 500, 4) < drafts_for(LIMITS, 1, 500, 4) / 4
    # A large batch reads every expert anyway.
    assert drafts_for(with_experts, 64, 500, 4) >= drafts_for(LIMITS, 64, 500, 4)


def test_the_workers_drafter_takes_the_sequences_whose_guesses_are_unsure():
    policy, passage = DraftPolicy(replace(LIMITS, max_drafter_drafts=3)), noise(100)
    quoting, writing = sequence_of(passage, passage[:20]), sequence_of(passage, passage[:1])
    quoting.draft_gain = writing.draft_gain = 1.5
    step = StepPlan(1, [], scheduled_tokens={quoting: 1, writing: 1})
    chosen = {it.sequence: (it.num_drafts, bool(it.guess)) for it in policy.choose(step, 8192)}
    assert chosen == {quoting: (31, True), writing: (3, False)}


def test_step_times_are_learnt_from_noisy_measurements():
    def seconds(num_decodes, num_kv_tokens, num_drafts):
        return 0.004 + 9e-5 * (num_decodes + num_drafts) + 1e-8 * num_kv_tokens

    times, generator = StepTimes(DENSE), random.Random(0)
    for _ in range(400):
        size, context, each = map(generator.choice, ((1, 8, 64), (200, 20_000), (0, 1, 4)))
        error = generator.choice([0.98, 1, 1.02] * 5 + [3])
        load = (size, size * context, size * each, size * each * context, 0)
        times.observe(load, seconds(*load[:3]) * error)
    for size, context in ((1, 1000), (16, 500), (32, 10_000)):
        each = np.array([0, 3])
        load = StepLoad(size, size * context, size * each, size * each * context)
        (plain, drafted), (true_plain, true_drafted) = times.predict(load), seconds(*load[:3])
        assert drafted / plain == pytest.approx(true_drafted / true_plain, rel=0.06)


def test_drafts_that_were_slow_for_a_while_are_tried_again():
    times, load = StepTimes(DENSE), StepLoad(1, 100, np.array([0, 4]))
    for num_drafts, seconds, num_steps, is_slow in ((4, 3, 5, 0), (0, 1, 20, 1), (0, 1, 3000, 0)):
        for _ in range(num_steps):
            times.observe((1, 100, num_drafts, 0, 0), seconds)
        plain, drafted = times.predict(load)
        assert (drafted > 2 * plain) == is_slow


@pytest.mark.parametrize("costs", [GPU_COSTS, CPU_COSTS], ids=["gpu", "cpu"])
def test_text_that_never_repeats_costs_nothing(costs):
    pairs = [bench.Pair(noise(2000, 1), noise(400, 2))]
    assert bench.replay("noise", pairs, bench.METHODS[2], costs).implied_speed_up > 0.995


def test_prose_is_drafted_as_well_as_by_prompt_lookup_though_guesses_are_a_step_old():
    words = Path(octavo.bench.__file__).with_name("opticks.txt").read_text("utf-8").split()
    pieces = [word[at : at + 3] for word in words[:600] for at in range(0, len(word), 3)]
    ids = np.unique(pieces, return_inverse=True)[1].tolist()
    pairs = [bench.Pair(ids[:64], ids[64:])]
    ngram, suffix = (bench.replay("", pairs, bench.METHODS[i], GPU_COSTS) for i in (0, 2))
    assert suffix.tokens_per_step > 0.98 * ngram.tokens_per_step > 1.2


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_an_edit_is_drafted_through_the_steps_in_flight(depth):
    old = noise(900)
    pairs = [bench.Pair(old, [*old[:300], 5, 6, *old[304:600], 7, *old[600:]])]
    ngram, suffix = (bench.replay("", pairs, bench.METHODS[i], GPU_COSTS, depth) for i in (0, 2))
    assert suffix.tokens_per_step > 3 * ngram.tokens_per_step > 9


def test_the_replay_drafts_what_a_worker_would():
    generator = random.Random(0)
    for _ in range(100):
        known = generator.choices(range(3), k=generator.randint(1, 60))
        start = generator.randint(max(len(known) - 3, 0), len(known))
        guess = Guess(start, array("i", generator.choices(range(3), k=generator.randint(0, 6))))
        tables = SequenceTables(torch.tensor([known]), torch.tensor([len(known)]), *[None] * 3)
        trees = TreeTables(torch.zeros(1, MAX_NODES, dtype=torch.int64), None, None)
        place_guesses(tables, trees, torch.tensor([[0, start, *guess.token_ids]]), 3)
        expected = trees.token_ids[0, 1:9].tolist()
        assert bench.worker_drafts(np.array(known, np.int32), guess, 8) == expected


def test_the_replay_reads_each_source_files_latest_edit(tmp_path):
    def git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        subprocess.run(["git", "-C", tmp_path, *identity, *arguments], check=True)

    git("init", "-q")
    for version in range(3):
        for name in ("é one.py", "two.c", "notes.txt"):
            (tmp_path / name).write_text(f"{name} = {version}\n" * 200, "utf-8")
        git("add", ".")
        git("commit", "-q", "--no-gpg-sign", "-m", "Change")
    edits = list(bench.read_edits(tmp_path))
    assert [answer for _, answer in edits] == ["two.c = 2\n" * 200, "é one.py = 2\n" * 200]
    assert all(answer.replace("= 2", "= 1") in prompt for prompt, answer in edits)
