import pytest

from tests.scheduler_service.batching.simulation import Simulation
from tests.scheduler_service.batching.test_planner import each_policy, scheduled, tokens

LOW, HIGH = 0.25, 0.75
SCORED = {"outputs": ("prompt_logprobs",)}


def test_prompts_make_equal_progress_a_block_at_a_time():
    simulation = Simulation(chunking_policy="equal-progress", max_batch_tokens=96)
    requests = [simulation.add(tokens(length, length), 1) for length in (200, 100, 20)]
    simulation.finish()
    assert [scheduled(simulation, request) for request in requests] == [
        [44, 48, 76, 32],
        [32, 48, 20, 0],
        [20, 0, 0, 0],
    ]


def test_an_unchunked_prompt_waits_for_a_step_that_holds_it_and_is_not_passed():
    simulation = Simulation(chunking_policy="none")
    requests = [simulation.add(tokens(length, length), 1) for length in (40, 41, 5)]
    simulation.finish()
    assert [scheduled(simulation, request) for request in requests] == [[40, 0], [0, 41], [0, 5]]


def test_an_unchunked_prompt_is_cut_if_no_step_holds_it():
    simulation = Simulation(chunking_policy="none")
    request = simulation.add(tokens(150, 0), 1)
    simulation.finish()
    assert scheduled(simulation, request) == [64, 64, 22]


def test_a_scored_prompt_takes_nothing_from_the_cache_and_keeps_to_the_limit():
    simulation = Simulation(max_scored_tokens=20)
    simulation.add(tokens(50, 0), 1)
    simulation.finish()
    scored = simulation.add(tokens(50, 0), 1, **SCORED)
    simulation.finish()
    assert scheduled(simulation, scored) == [0, 20, 20, 10]


def test_a_prompt_that_needs_two_rows_of_logits_is_not_passed_by_those_that_need_one():
    simulation = Simulation(max_logit_rows=2, depth=1)
    simulation.add(tokens(4, 0), 2, outputs=("generation_logits",))
    both = simulation.add(tokens(4, 1), 1, outputs=("generation_logits", "context_logits"))
    for seed in range(2, 12):
        simulation.add(tokens(4, seed), 3, outputs=("generation_logits",))
    simulation.finish()
    assert scheduled(simulation, both)[:6] == [0, 0, 1, 1, 1, 1]


@each_policy
def test_requests_start_by_priority_and_then_by_age(policy):
    simulation = Simulation(max_batch_size=1, policy=policy)
    priorities = [LOW, 0.5, HIGH, 0.5, HIGH]
    sequences = [simulation.add(tokens(4, 0), 2, priority=p).sequence for p in priorities]
    simulation.finish()
    started = [sequence for step in simulation.steps for sequence in step.new_sequences]
    assert [sequences.index(sequence) for sequence in started] == [2, 4, 1, 3, 0]


@each_policy
@pytest.mark.parametrize("room", [{"max_batch_size": 2}, {"group_sizes": [6]}])
def test_only_max_utilization_preempts_the_lowest_priority_for_a_higher(policy, room):
    simulation = Simulation(policy=policy, **room)
    low, middle = (simulation.add(tokens(20, i), 12, priority=p) for i, p in enumerate([LOW, 0.5]))
    simulation.advance()
    high = simulation.add(tokens(20, 2), 2, priority=HIGH)
    simulation.run_until(lambda: high.output)
    preempts = policy == "max-utilization"
    assert not middle.state.has_ended or not preempts
    simulation.finish()
    assert (low.state.stats.num_preemptions, simulation.planner.num_preemptions) == (
        (1, 1) if preempts else (0, 0)
    )


def test_nobody_is_preempted_for_an_equal_priority():
    simulation = Simulation(max_batch_size=1)
    for seed in range(3):
        simulation.add(tokens(4, seed), 8, priority=HIGH)
        simulation.advance()
    simulation.finish()
    assert simulation.planner.num_preemptions == 0


def test_a_higher_priority_takes_the_tokens_of_a_running_prompt():
    simulation = Simulation(depth=1)
    low = simulation.add(tokens(200, 0), 1, priority=LOW)
    simulation.advance()
    high = simulation.add(tokens(60, 1), 1, priority=HIGH)
    simulation.finish()
    assert (scheduled(simulation, high)[1], scheduled(simulation, low)[1]) == (60, 4)


def test_nobody_waits_for_a_prefix_that_a_lower_priority_is_computing():
    simulation = Simulation(depth=1)
    simulation.add(tokens(200, 0), 1, priority=LOW)
    simulation.advance()
    high = simulation.add(tokens(200, 0), 1, priority=HIGH)
    assert high.sequence in simulation.plan().scheduled_tokens


def test_nobody_is_preempted_for_one_that_waits_for_a_prefix():
    simulation = Simulation(group_sizes=[20], max_batch_tokens=32)
    low = simulation.add(tokens(4, 1), 12, priority=LOW)
    simulation.advance()
    for seed in range(2):
        simulation.add(tokens(192, 0) + tokens(4, seed), 1, priority=HIGH)
    simulation.finish()
    assert low.state.stats.num_preemptions == 0
