from collections import Counter
from itertools import count

import pytest

from scheduler_service.batching import adapter_admission, fairness
from scheduler_service.batching.budget import CHUNKING
from scheduler_service.batching.fairness import Share
from scheduler_service.peft.cache import cache
from scheduler_service.peft.cache.cache import AdapterCache
from tests.scheduler_service.batching.simulation import Simulation
from tests.scheduler_service.batching.test_planner import each_policy, scheduled, tokens
from tests.scheduler_service.peft.cache_simulation import make_adapter

A, B, C = Share("a"), Share("b"), Share("c")
HEAVY = Share("heavy", 3)

_seeds = count()


def add(simulation, share, length=4, max_tokens=4, **wishes):
    return simulation.add(tokens(length, next(_seeds)), max_tokens, share=share, **wishes)


def compete(simulation, shapes, num_steps):
    """Keeps each share's queue filled with requests of its shape, and counts its tokens."""
    start = len(simulation.steps)
    while len(simulation.steps) < start + num_steps:
        for share, shape in shapes.items():
            while sum(s.share == share for s in simulation.planner.queues.waiting) < 8:
                add(simulation, share, **shape)
        simulation.advance()
    served = Counter()
    for step in simulation.steps[start:]:
        for sequence, num_tokens in step.scheduled_tokens.items():
            served[sequence.share] += num_tokens
    return served


def steps_from_room_to_start(simulation, late):
    """Room comes free as the first request ends."""
    simulation.run_until(lambda: any(r.state.has_ended for r in simulation.requests))
    start = len(simulation.steps)
    simulation.run_until(lambda: late.sequence in simulation.planner.queues.running)
    return len(simulation.steps) - start


@pytest.mark.parametrize(
    "room",
    [{"max_batch_size": 4}, {"group_sizes": [8], "policy": "guaranteed-no-evict"}],
    ids=["slots", "blocks"],
)
def test_a_request_passes_500_of_another_tenant_as_room_comes_free(room):
    simulation = Simulation(**room)
    for index in range(500):
        add(simulation, A, 4, 16 + index % 8, priority=1)
    simulation.run_until(lambda: len(simulation.steps) > 4)
    late = add(simulation, B, 20, priority=0)
    simulation.advance()
    assert late.sequence in simulation.planner.queues.waiting
    assert steps_from_room_to_start(simulation, late) <= 5


@pytest.mark.parametrize("lookahead", [2, 512])
def test_a_request_passes_another_tenants_that_wait_for_adapter_room(lookahead, monkeypatch):
    monkeypatch.setattr(cache, "LOOKAHEAD", lookahead)
    simulation = Simulation(cache=AdapterCache(2, 1, 1))
    for index in range(30):
        add(simulation, A, adapter=make_adapter(f"a{index}"))
    simulation.run_until(lambda: simulation.steps)
    late = add(simulation, B, adapter=make_adapter("b"))
    simulation.run_until(lambda: late.output)
    assert sum(request.state.has_ended for request in simulation.requests) <= 3


def test_a_tenant_that_waits_out_of_view_comes_into_it(monkeypatch):
    monkeypatch.setattr(adapter_admission, "LOOKAHEAD", 2)
    simulation = Simulation(max_batch_size=1)
    requests = [add(simulation, Share(name)) for name in "aaabbbcccddd"]
    simulation.run_until(lambda: sum(r.state.has_ended for r in requests) == 4)
    assert {r.wish.share.tenant for r in requests if r.state.has_ended} == set("abcd")


@pytest.mark.parametrize("chunking_policy", CHUNKING)
@pytest.mark.parametrize(
    ("light", "heavy"),
    [((4, 12), (4, 12)), ((30, 1), (80, 1)), ((80, 1), (30, 1)), ((2, 12), (20, 4))],
    ids=["output", "long prompts", "short prompts", "mixed"],
)
def test_weights_of_1_and_3_give_tokens_in_that_ratio(light, heavy, chunking_policy):
    simulation = Simulation(max_batch_tokens=32, chunking_policy=chunking_policy)
    light, heavy = ({"length": length, "max_tokens": most} for length, most in (light, heavy))
    served = compete(simulation, {A: light | {"priority": 1}, HEAVY: heavy}, 120)
    assert served[HEAVY] / served[A] == pytest.approx(3, rel=0.15)


def test_decodes_share_a_step_that_is_too_small_for_all():
    simulation = Simulation(max_batch_tokens=4, max_batch_size=16, depth=1)
    shape = {"length": 1, "max_tokens": 8}
    served = compete(simulation, {A: shape, HEAVY: shape}, 200)
    assert served[HEAVY] / served[A] == pytest.approx(3, rel=0.2)


@pytest.mark.parametrize("has_decode", [False, True], ids=["idle", "one stream"])
def test_tokens_that_a_tenant_left_unused_are_neither_its_credit_nor_anothers_debt(has_decode):
    simulation, shape = Simulation(max_batch_tokens=32), {"length": 16, "max_tokens": 2}
    add(simulation, B, 4, 200 if has_decode else 1)
    compete(simulation, {A: shape}, 60)
    served = compete(simulation, {A: shape, B: shape}, 20)
    assert served[A] == pytest.approx(served[B], rel=0.2)


def test_a_tenant_that_cannot_use_its_share_earns_a_newcomer_no_credit():
    simulation = Simulation(max_batch_tokens=32, max_scored_tokens=1)
    shape = {"length": 16, "max_tokens": 2}
    add(simulation, C, 100, 1, outputs=("prompt_logprobs",))
    compete(simulation, {A: shape}, 60)
    served = compete(simulation, {A: shape, B: shape}, 20)
    assert served[A] == pytest.approx(served[B], rel=0.2)


def test_a_tenant_that_leaves_between_requests_keeps_its_debt():
    simulation, served = Simulation(max_batch_size=1), Counter()
    for _ in range(6):
        request = add(simulation, B, 4, 24)
        while not request.state.has_ended:
            served += compete(simulation, {A: {"length": 4, "max_tokens": 2}}, 1)
    assert served[A] == pytest.approx(served[B], rel=0.25)


def test_tenants_that_have_left_are_forgotten(monkeypatch):
    monkeypatch.setattr(fairness, "MAX_DEBTORS", 3)
    simulation = Simulation(max_batch_size=1)
    requests = [add(simulation, Share(str(index))) for index in range(10)]
    simulation.run_until(lambda: requests[-2].state.has_ended)
    kept = simulation.planner.queues.tenants
    assert (len(kept), len(kept._debts)) == (1, 3)
    simulation.finish()
    assert (len(kept), len(kept._debts)) == (0, 0)


@each_policy
def test_a_priority_neither_passes_nor_preempts_another_tenants_request(policy):
    simulation = Simulation(max_batch_size=1, policy=policy)
    running, queued = add(simulation, A, priority=0), add(simulation, B, priority=0)
    simulation.advance()
    urgent = add(simulation, C, priority=1)
    simulation.finish()
    started = [sequence for step in simulation.steps for sequence in step.new_sequences]
    assert started == [request.sequence for request in (running, queued, urgent)]


def test_a_priority_preempts_its_own_tenants_request_though_anothers_is_lower():
    simulation = Simulation(max_batch_size=2)
    own, other = add(simulation, A, 4, 12, priority=0.5), add(simulation, B, 4, 12, priority=0)
    simulation.advance()
    urgent = add(simulation, A, priority=1)
    simulation.finish()
    assert [r.state.stats.num_preemptions for r in (own, other, urgent)] == [1, 0, 0]


def test_blocks_are_taken_from_the_tenant_that_is_furthest_ahead():
    simulation = Simulation(group_sizes=[16], tokens_per_block=4)
    older = [add(simulation, A, 4, 24) for _ in range(3)]
    simulation.advance()
    youngest = add(simulation, B, 4, 24, priority=0)
    simulation.run_until(lambda: simulation.planner.num_preemptions)
    assert youngest.sequence in simulation.planner.queues.running
    assert simulation.planner.queues.waiting == [older[-1].sequence]


def test_tenants_that_each_need_the_whole_pool_all_finish():
    simulation = Simulation(group_sizes=[8], tokens_per_block=4)
    requests = [add(simulation, share, 4, 28) for share in (A, B, HEAVY)]
    simulation.finish()
    assert [request.output for request in requests] == [request.expected for request in requests]
    assert 0 < simulation.planner.num_preemptions <= 4


def test_a_prefix_that_another_tenant_is_computing_is_computed_once():
    simulation = Simulation()
    requests = [simulation.add(tokens(193, 0), 1, share=share) for share in (A, B)]
    simulation.finish()
    assert [sum(scheduled(simulation, request)) for request in requests] == [193, 1]
