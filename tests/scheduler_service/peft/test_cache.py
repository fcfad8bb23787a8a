"""Who is evicted, and who waits."""

import pytest

from octavo_api.v1 import adapter_pb2
from scheduler_service.batching.adapter_admission import LOOKAHEAD
from scheduler_service.peft.cache.cache import PATIENCE_STEPS
from tests.scheduler_service.peft.cache_simulation import CacheSimulation, make_adapter

A, B, C, D = map(make_adapter, "abcd")
LIMITS = {"host_pages": "host", "device_pages": "device", "device_slots": "device"}


def residents(simulation, tier):
    digests = getattr(simulation.cache, tier).residents
    return {adapter for adapter in (A, B, C, D) if adapter.digest in digests}


def start(simulation, adapter, max_tokens=400):
    sequence = simulation.add(adapter, max_tokens)
    simulation.run_until(lambda: sequence in simulation.planner.queues.running)
    return sequence


@pytest.mark.parametrize("limit", LIMITS)
def test_the_least_recently_used_goes_first(limit):
    simulation = CacheSimulation(**{limit: 3})
    simulation.serve(A, B, C, A, D)
    assert residents(simulation, LIMITS[limit]) == {A, C, D}
    simulation.serve(B)
    assert residents(simulation, LIMITS[limit]) == {A, B, D}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_done_task_goes_before_an_older_one_that_is_waited_for(limit):
    simulation = CacheSimulation(**{limit: 2})
    simulation.serve(A, B)
    simulation.add(C)
    simulation.add(A)
    simulation.finish()
    assert getattr(simulation.cache, LIMITS[limit]).num_loads == 3


def test_nothing_is_evicted_unless_that_makes_room():
    simulation = CacheSimulation(device_pages=3)
    simulation.serve(A, B)
    running = start(simulation, C)
    large = simulation.add(make_adapter("large", 3))
    simulation.run_until(lambda: simulation.num_steps > 20)
    assert residents(simulation, "device") == {A, B, C}
    simulation.cancel(running)
    simulation.finish()
    assert large in simulation.completed


def test_adapters_load_while_their_requests_wait_for_the_batch():
    simulation = CacheSimulation(max_batch_size=1)
    running = start(simulation, None)
    simulation.add(A)
    simulation.run_until(lambda: simulation.cache.device.has_loaded(A.digest))
    assert simulation.planner.queues.running == [running]


@pytest.mark.parametrize("limit", LIMITS)
def test_a_busy_adapter_cannot_starve_a_cold_one(limit):
    simulation = CacheSimulation(**{limit: 1})
    start(simulation, A, max_tokens=6)
    cold, first_step = simulation.add(B), simulation.num_steps
    while cold not in simulation.completed:
        assert simulation.num_steps - first_step < PATIENCE_STEPS + 16
        simulation.add(A, max_tokens=6)
        simulation.advance()
    assert len(simulation.completed) > PATIENCE_STEPS // 2, "cached requests should overtake first"
    simulation.finish()


@pytest.mark.parametrize("num_held", [1, LOOKAHEAD + 1])
def test_base_requests_pass_those_that_wait_for_room(num_held):
    simulation = CacheSimulation(device_slots=1)
    running = start(simulation, A)
    for _ in range(num_held):
        simulation.add(B)
    simulation.run_until(lambda: simulation.num_steps > 2 * PATIENCE_STEPS)
    base = simulation.add(None)
    assert simulation.plan().new_sequences == [base]
    assert simulation.planner.queues.running == [running, base]


def test_others_pass_a_request_whose_load_is_slow():
    simulation = CacheSimulation()
    simulation.serve(A)
    slow = simulation.add(B)
    others = {simulation.add(None), simulation.add(A)}
    simulation.run_until(lambda: others <= simulation.completed, finishes_loads=False)
    assert simulation.planner.queues.waiting == [slow]


def test_a_paused_task_leaves_the_device_and_keeps_the_host():
    simulation = CacheSimulation(host_pages=1, num_blocks=12)
    start(simulation, None, max_tokens=20)
    paused = start(simulation, A, max_tokens=20)
    assert simulation.cache.residency(A.digest).state == adapter_pb2.TASK_STATE_ACTIVE
    simulation.run_until(lambda: paused in simulation.planner.queues.waiting)
    rival = simulation.add(B)
    simulation.run_until(simulation.reset_device)
    assert simulation.cache.residency(A.digest) == adapter_pb2.AdapterResidency(
        state=adapter_pb2.TASK_STATE_PAUSED, is_on_host=True, is_on_device=False
    )
    simulation.finish()
    assert {paused, rival} <= simulation.completed
    assert simulation.cache.host.num_loads == 2


@pytest.mark.parametrize("limit", LIMITS)
def test_requests_from_a_context_worker_cannot_starve_a_cold_adapter(limit):
    simulation = CacheSimulation(**{limit: 1})

    def hand_over(adapter, max_tokens):
        sequence = simulation.add(adapter, max_tokens)
        simulation.planner.queues.remove(sequence)
        sequence.stats.num_cached_tokens = 0
        simulation.planner.queues.adopt(sequence, goes_first=False)
        return sequence

    start(simulation, A, max_tokens=6)
    cold, first_step = hand_over(B, 2), simulation.num_steps
    while cold not in simulation.completed:
        assert simulation.num_steps - first_step < PATIENCE_STEPS + 16
        hand_over(A, 6)
        simulation.advance()
    simulation.finish()
