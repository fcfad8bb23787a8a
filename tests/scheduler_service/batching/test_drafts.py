"""How much is drafted, as acceptance and the batch change."""

import random
from array import array
from dataclasses import replace

import pytest

from scheduler_service.batching.drafts import DraftLimits, DraftPolicy
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import StepPlan, StepResult
from scheduler_service.batching.step_times import StepSizes
from tests.scheduler_service.batching.simulation import Simulation

CHAIN = DraftLimits(max_drafter_drafts=8, max_step_picks=256)


def run(limits, chances, num_steps=600):
    """`chances(step)` has, by sequence, the chance that a draft is right if those before it are.

    Returns each step's drafts by sequence, and the rate against plain decoding's under the
    policy's own model of a step's time.
    """
    policy, generator = DraftPolicy(limits), random.Random(0)
    sequences = [Sequence(array("i", [0] * 500), 1, 1 << 20, max_drafts=127) for _ in chances(1)]
    history, num_tokens, seconds = [], 0, 0.0
    for number in range(1, num_steps + 1):
        step = StepPlan(number, [], scheduled_tokens=dict.fromkeys(sequences, 1))
        chosen = {it.sequence: it.num_drafts for it in policy.choose(step, 8192)}
        counts, num_new = [chosen.get(sequence, 0) for sequence in sequences], []
        for count, chance in zip(counts, chances(number), strict=True):
            num_new.append(
                1 + next((n for n in range(count) if generator.random() > chance), count)
            )
        assert len(sequences) + sum(counts) <= limits.max_step_picks
        policy.observe(
            step, StepResult(number, [0] * len(counts), [], num_new, [], [], 0, {}, counts)
        )
        history.append(counts)
        num_tokens += sum(num_new)
        seconds += 1 + sum(counts) / (limits.sizes.free_tokens + len(counts))
        seconds += 0.05 * any(counts) + limits.sizes.draft_cost * max(counts)
    return history, num_tokens / len(sequences) / seconds


def mean_drafts(history):
    return sum(map(sum, history[100:])) / sum(map(len, history[100:]))


@pytest.mark.parametrize("batch_size", [1, 16, 200, 256])
@pytest.mark.parametrize(
    "limits", [CHAIN, replace(CHAIN, sizes=StepSizes(free_tokens=8, draft_cost=0.3))]
)
def test_drafts_that_are_never_right_cost_little(limits, batch_size):
    assert run(limits, lambda _: [0] * batch_size)[1] > 0.98


def test_less_is_drafted_as_the_batch_grows_or_acceptance_falls():
    by_size = [mean_drafts(run(CHAIN, lambda _, n=n: [0.7] * n)[0]) for n in (1, 40, 100, 256)]
    assert by_size == sorted(set(by_size), reverse=True) and by_size[0] > 7.9 and not by_size[-1]
    by_chance = [mean_drafts(run(CHAIN, lambda _, p=p: [p] * 30)[0]) for p in (0.9, 0.6, 0.3, 0.1)]
    assert by_chance == sorted(set(by_chance), reverse=True) and by_chance[-1] < 0.3


def test_a_sequence_that_starts_to_quote_is_found_among_those_that_do_not():
    history, _ = run(CHAIN, lambda step: [float(step > 300)] + [0] * 7)
    assert {counts[0] for counts in history[330:]} == {8}
    # The others only ever get trials.
    assert max(max(counts[1:]) for counts in history) == 1


def test_a_draft_model_reads_few_prompts_in_vain_and_makes_use_of_those_it_has_read():
    limits = replace(CHAIN, sizes=StepSizes(draft_cost=0.1), catch_up_cost=1)
    history, _ = run(limits, lambda _: [0] * 8)
    assert sum(map(any, zip(*history, strict=True))) == 2
    history, _ = run(limits, lambda step: [0.9 * (step > 1)])
    assert all(map(any, history[:60]))


def test_without_adapting_every_sequence_gets_an_equal_share_of_the_room():
    history, _ = run(replace(CHAIN, is_adaptive=False), lambda _: [0] * 64, 3)
    assert history == [[3] * 64] * 3


def test_a_sequence_from_an_older_worker_gets_its_turn_at_a_trial():
    sequences = [Sequence(array("i", [0]), 1, 99, max_drafts=127) for _ in range(100)]
    policy, moved = DraftPolicy(CHAIN), sequences[-1]
    policy.choose(StepPlan(1 << 20, [], scheduled_tokens={moved: 1}), 8192)
    Simulation().planner.queues.adopt(moved)
    steps = (
        StepPlan(number, [], scheduled_tokens=dict.fromkeys(sequences, 1))
        for number in range(1, 200)
    )
    assert any(it.sequence is moved for step in steps for it in policy.choose(step, 8192))
