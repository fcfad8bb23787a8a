import pytest

from scheduler_service.batching.queues import IDLE_TICKS
from scheduler_service.peft.cache import cache
from tests.scheduler_service.batching.simulation import Simulation
from tests.scheduler_service.batching.test_planner import each_policy, tokens
from tests.scheduler_service.peft.cache_simulation import make_adapter

A, B = map(make_adapter, "ab")


def tables(request):
    return [sequence.blocks.tables[0][:] for sequence in request.state.local.sequences]


def test_a_held_sequence_gives_up_its_slot_once_it_has_been_idle_too_long():
    simulation = Simulation(max_batch_size=1)
    idle = simulation.add(tokens(20, 0), 3, has_callback=True)
    other = simulation.add(tokens(20, 1), 3)
    simulation.run_until(lambda: idle.questions, serves_clients=False)
    for _ in range(IDLE_TICKS):
        simulation.tick()
        assert simulation.plan() is None
    simulation.tick()
    assert simulation.planner.queues.parked == {idle.sequence}
    simulation.run_until(lambda: other.state.has_ended, serves_clients=False)
    simulation.finish()
    assert simulation.events["resume with edited logits"] == 1


def test_an_answer_starts_the_idle_time_afresh():
    simulation = Simulation()
    request = simulation.add(tokens(20, 0), 3, has_callback=True)
    for _ in range(3):
        simulation.run_until(lambda: request.questions, serves_clients=False)
        for _ in range(IDLE_TICKS):
            simulation.tick()
        simulation.answer(request)
    simulation.finish()
    assert simulation.planner.num_preemptions == 0


@pytest.mark.parametrize(("num_prompt_tokens", "num_copies"), [(40, 2), (32, 0)])
def test_forks_share_full_blocks_and_copy_only_a_part_filled_one(num_prompt_tokens, num_copies):
    simulation = Simulation()
    request = simulation.add(tokens(num_prompt_tokens, 0), 4, beam_widths=(3,))
    simulation.advance()
    prompt_blocks = tables(request)[0]
    assert tables(request) == [prompt_blocks] * 3
    assert list(simulation.plan().scheduled_tokens.values()) == [1, 1, 1]
    assert [table[:2] for table in tables(request)] == [prompt_blocks[:2]] * 3
    assert (simulation.num_free, simulation.events["copy"]) == (64 - 2 - 3, num_copies)
    simulation.finish()


def test_return_sequences_compute_their_prompt_once():
    simulation = Simulation()
    simulation.add(tokens(33, 0), 1, num_sequences=3)
    simulation.finish()
    assert sum(sum(step.scheduled_tokens.values()) for step in simulation.steps) == 33 + 2


@each_policy
@pytest.mark.parametrize("room", [{"max_batch_size": 2}, {"group_sizes": [3]}])
def test_beams_that_do_not_fit_together_take_turns(policy, room):
    simulation = Simulation(policy=policy, **room)
    simulation.add(tokens(40, 0), 5, beam_widths=(4,))
    simulation.finish()
    assert simulation.events["preemption of a held beam"]


@each_policy
def test_beams_that_wait_only_for_their_client_are_not_preempted(policy):
    simulation = Simulation(max_batch_size=2, policy=policy)
    beams = simulation.add(tokens(4, 0), 3, beam_widths=(2,), has_callback=True)
    simulation.add(tokens(4, 1), 3)
    simulation.run_until(lambda: beams.questions, serves_clients=False)
    assert simulation.plan() is None
    simulation.finish()
    assert simulation.planner.num_preemptions == 0


def test_a_fork_is_not_held_back_for_one_that_waits_for_its_adapters_room(monkeypatch):
    monkeypatch.setattr(cache, "PATIENCE_STEPS", 0)
    simulation = Simulation(max_batch_size=1, cache=cache.AdapterCache(1, 1, 1))
    beams = simulation.add(tokens(4, 0), 3, beam_widths=(2,), adapter=A)
    simulation.run_until(lambda: len(beams.state.local.sequences) == 2)
    simulation.add(tokens(4, 1), 3, adapter=B, priority=1)
    simulation.finish()
    assert simulation.events["fork with no slot"]


def test_a_preempted_request_is_not_hidden_by_those_that_wait_for_its_adapters_room(monkeypatch):
    monkeypatch.setattr(cache, "LOOKAHEAD", 3)
    simulation = Simulation(max_batch_size=1, cache=cache.AdapterCache(1, 1, 1))
    preempted = simulation.add(tokens(4, 0), 8, adapter=A)
    simulation.run_until(lambda: preempted.output)
    for adapter in (None, B, B, B):
        simulation.add(tokens(4, 1), 2, adapter=adapter, priority=1)
    simulation.finish()
    assert preempted.state.stats.num_preemptions


def test_prompts_keep_their_order_while_a_higher_priority_waits_for_its_adapter():
    simulation = Simulation(depth=1, cache=cache.AdapterCache(1, 1, 1))
    older = simulation.add(tokens(120, 0), 1, adapter=A)
    simulation.run_until(lambda: simulation.steps)
    simulation.add(tokens(4, 1), 1, adapter=B, priority=1)
    simulation.add(tokens(64, 2), 1)
    assert simulation.plan().scheduled_tokens[older.sequence] == 56
