import random

import pytest

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1.response_pb2 import FINISH_REASON_LENGTH
from scheduler_service.admission.validation import total_length
from scheduler_service.batching.policies import POLICIES
from tests.scheduler_service.batching.fake_model import VOCAB_SIZE
from tests.scheduler_service.batching.simulation import Simulation

each_depth = pytest.mark.parametrize("depth", [1, 2, 4])
each_policy = pytest.mark.parametrize("policy", POLICIES)


def tokens(length, seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def scheduled(simulation, request):
    return [step.scheduled_tokens.get(request.sequence, 0) for step in simulation.steps]


def num_cached_when_sent(simulation, prompt, **options):
    request = simulation.add(prompt, 1, **options)
    simulation.finish()
    assert request.output == request.expected
    return request.usage.num_cached_tokens


@each_depth
def test_a_cancelled_prompt_leaves_only_its_written_blocks_for_reuse(depth):
    simulation = Simulation(max_batch_tokens=32, depth=depth)
    cancelled = simulation.add(tokens(400, 0), 8)
    simulation.advance()
    simulation.cancel(cancelled)
    assert num_cached_when_sent(simulation, tokens(400, 0)) == 32


def test_the_blocks_of_a_failed_step_are_not_reused():
    simulation = Simulation(max_batch_tokens=32)
    failed = simulation.add(tokens(100, 0), 8, fails_at=40)
    neighbour = simulation.add(tokens(5, 1), 8)
    simulation.finish()
    assert failed.state.error and not failed.output
    assert neighbour.output == neighbour.expected
    # The first chunk shared its step with the neighbour's prompt, and the second one failed.
    assert num_cached_when_sent(simulation, tokens(100, 0)) == 16


def test_a_cached_prompt_still_computes_its_last_token():
    simulation = Simulation()
    assert num_cached_when_sent(simulation, tokens(48, 0)) == 0
    assert num_cached_when_sent(simulation, tokens(48, 0)) == 32
    assert num_cached_when_sent(simulation, [*tokens(48, 0), 0]) == 48


def test_a_prefix_is_shared_only_under_one_salt():
    simulation = Simulation()
    salts = ["a", "b", "", "a"]
    cached = [num_cached_when_sent(simulation, tokens(40, 0), salt=salt) for salt in salts]
    assert cached == [0, 0, 0, 32]


@each_depth
@each_policy
def test_steps_keep_to_the_budget_when_admissions_evict_each_others_prefixes(depth, policy):
    simulation = Simulation(group_sizes=[24], max_batch_tokens=64, depth=depth, policy=policy)
    prefixes = [tokens(96, 0), tokens(96, 1)]
    for prefix in prefixes:
        num_cached_when_sent(simulation, prefix)
    requests = [simulation.add(prefixes[i % 2] + tokens(104, 2 + i), 8) for i in range(6)]
    simulation.finish()
    assert max(sum(step.scheduled_tokens.values()) for step in simulation.steps) == 64
    assert all(request.output == request.expected for request in requests)
    assert simulation.events["prefix hit"] and simulation.events["eviction"]


@each_policy
@pytest.mark.parametrize(("num_prompt_tokens", "max_tokens"), [(112, 16), (113, 15), (127, 1)])
def test_a_request_that_needs_the_whole_pool_finishes(policy, num_prompt_tokens, max_tokens):
    simulation = Simulation(group_sizes=[8], policy=policy)
    request = pb.GenerateRequest(max_tokens=max_tokens)
    assert total_length(request, num_prompt_tokens, simulation.max_model_len) == 128
    shapes = [(3, 4), (num_prompt_tokens, max_tokens), (3, 4)]
    requests = [simulation.add(tokens(length, 0), count) for length, count in shapes]
    simulation.finish()
    assert [len(request.output) for request in requests] == [4, max_tokens, 4]


@pytest.mark.parametrize(
    ("num_prompt_tokens", "max_tokens", "field"),
    [(128, 1, "prompt"), (129, 1, "prompt"), (113, 16, "max_tokens"), (20, 500, "max_tokens")],
)
def test_a_request_that_can_never_fit_is_refused(num_prompt_tokens, max_tokens, field):
    with pytest.raises(OctavoError, match="limit of 128") as caught:
        total_length(pb.GenerateRequest(max_tokens=max_tokens), num_prompt_tokens, 128)
    assert caught.value.field == field


@each_depth
@pytest.mark.parametrize("num_long", [1, 3])
@pytest.mark.parametrize("num_blocks", [100, 400], ids=["room for one", "room for all"])
def test_a_short_request_is_served_while_long_prompts_are_in_prefill(depth, num_long, num_blocks):
    simulation = Simulation(group_sizes=[num_blocks], depth=depth)
    long = [simulation.add(tokens(1200, i), 2) for i in range(num_long)]
    simulation.advance()
    short = simulation.add(tokens(10, 9), 4)
    simulation.run_until(lambda: short.state.has_ended)
    assert scheduled(simulation, short)[depth : depth + 4] == [10, 1, 1, 1]
    # The long prompt has all that the short request leaves.
    assert scheduled(simulation, long[0])[depth - 1 : depth + 4] == [64, 54, 63, 63, 63]
    assert not any(request.output for request in long)
    simulation.finish()
    assert all(request.output == request.expected for request in [short, *long])


def test_a_stream_of_short_requests_leaves_a_long_prompt_half_of_each_step():
    simulation = Simulation(group_sizes=[128], max_batch_size=16)
    long = simulation.add(tokens(640, 0), 1)
    for seed in range(1, 40):
        simulation.add(tokens(30, seed), 1)
    simulation.finish()
    assert scheduled(simulation, long)[:19] == [32] * 18 + [64]


def crowded_pool(second_max_tokens=8):
    """Two sequences hold all four blocks with a step in flight, and the older needs another."""
    simulation = Simulation(group_sizes=[4], tokens_per_block=4)
    first = simulation.add(tokens(4, 0), 12)
    second = simulation.add(tokens(4, 1), second_max_tokens)
    simulation.run_until(lambda: len(first.output) == 4)
    assert (simulation.num_free, len(simulation.worker.in_flight)) == (0, 1)
    return simulation, first, second


def test_the_younger_is_preempted_when_the_pool_is_full_and_then_resumes():
    simulation, first, second = crowded_pool()
    simulation.plan()
    assert simulation.planner.queues.waiting == [second.sequence]
    simulation.finish()
    assert simulation.planner.num_preemptions == 1
    assert (first.output, second.output) == (first.expected, second.expected)
    assert second.usage.num_cached_tokens == 0


def test_results_from_before_a_preemption_are_dropped_after_the_resume():
    simulation = Simulation(group_sizes=[8], tokens_per_block=4, depth=4)
    first = simulation.add(tokens(16, 0), 8, max_in_flight=1)
    second = simulation.add(tokens(12, 1), 8)
    simulation.advance()
    simulation.plan()
    simulation.cancel(first)
    simulation.finish()
    assert simulation.events["stale result after a resume"] == 3
    assert second.output == second.expected


def test_blocks_that_are_about_to_be_free_save_a_preemption():
    simulation = Simulation(group_sizes=[6], tokens_per_block=4)
    oldest, cancelled, youngest = (simulation.add(tokens(4, seed), 8) for seed in range(3))
    simulation.run_until(lambda: len(oldest.output) == 4)
    simulation.cancel(cancelled)
    # Both of the others need a block for their next step.
    assert (simulation.num_free, simulation.kv.pools[0].num_draining) == (0, 2)
    simulation.finish()
    assert simulation.planner.num_preemptions == 0
    assert (oldest.output, youngest.output) == (oldest.expected, youngest.expected)


def test_one_preemption_is_enough_while_its_blocks_drain():
    simulation = Simulation(group_sizes=[8], tokens_per_block=4)
    requests = [simulation.add(tokens(4, seed), 8) for seed in range(4)]
    simulation.run_until(lambda: len(requests[0].output) == 4)
    for _ in range(3):
        assert simulation.plan() is None
    assert simulation.planner.queues.waiting == [requests[-1].sequence]


def test_a_sequence_whose_last_step_is_in_flight_is_not_preempted():
    simulation, first, second = crowded_pool(second_max_tokens=5)
    simulation.finish()
    assert simulation.planner.num_preemptions == 0
    assert (first.output, second.output) == (first.expected, second.expected)


@each_depth
@pytest.mark.parametrize("max_tokens", [1, 2, 7])
def test_the_length_limit_costs_no_surplus_step(depth, max_tokens):
    simulation = Simulation(depth=depth)
    request = simulation.add(tokens(10, 0), max_tokens)
    simulation.finish()
    assert scheduled(simulation, request) == [10] + [1] * (max_tokens - 1)
    assert request.finish_reason == FINISH_REASON_LENGTH


@pytest.mark.parametrize(("max_in_flight", "num_steps"), [(1, 1), (2, 2), (8, 4)])
def test_steps_go_out_ahead_of_results_up_to_the_lower_limit(max_in_flight, num_steps):
    simulation = Simulation(depth=4)
    simulation.add(tokens(10, 0), 20, max_in_flight=max_in_flight)
    assert sum(simulation.plan() is not None for _ in range(8)) == num_steps


def test_eviction_takes_the_least_recently_used_prefix_from_its_end():
    simulation = Simulation(group_sizes=[7], tokens_per_block=4)
    first, second = tokens(13, 0), tokens(13, 1)
    for prompt in (first, second, first):
        num_cached_when_sent(simulation, prompt)
    # Each prefix has three blocks and one is empty, so this evicts one.
    num_cached_when_sent(simulation, tokens(5, 2))
    assert num_cached_when_sent(simulation, first) == 12
    assert num_cached_when_sent(simulation, second) == 8


def test_guaranteed_no_evict_admits_only_what_can_run_to_its_limit():
    simulation = Simulation(group_sizes=[8], policy="guaranteed-no-evict")
    requests = [simulation.add(tokens(5, seed), 60) for seed in range(3)]
    assert list(simulation.plan().scheduled_tokens) == [
        request.sequence for request in requests[:2]
    ]
    simulation.finish()
    assert all(request.output == request.expected for request in requests)


@each_depth
def test_a_static_batch_takes_nobody_in_until_all_of_it_has_ended(depth):
    simulation = Simulation(policy="static-batch", depth=depth)
    brief, lasting = simulation.add(tokens(5, 0), 2), simulation.add(tokens(5, 1), 9)
    simulation.advance()
    late = simulation.add(tokens(5, 2), 2)
    simulation.finish()
    assert scheduled(simulation, brief) == [5, 1] + [0] * 9
    assert scheduled(simulation, lasting) == [5] + [1] * 8 + [0, 0]
    assert scheduled(simulation, late) == [0] * 9 + [5, 1]
