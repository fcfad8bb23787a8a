import pytest

from tests.scheduler_service.batching.fake_worker import STEP_SECONDS, TOKEN_SECONDS
from tests.scheduler_service.batching.simulation import Simulation
from tests.scheduler_service.batching.test_planner import scheduled, tokens


def roomy(**settings):
    return Simulation(group_sizes=[2048], max_batch_size=32, max_batch_tokens=2048, **settings)


def widest_spans(prompts, **options):
    """Of the step with the most rows in spans, each span by the prompts that it covers."""
    simulation = roomy()
    sequences = [simulation.add(p, 14, **options).sequence for p in prompts]
    simulation.finish()
    step = max(simulation.steps, key=lambda step: sum(len(s.rows) for s in step.cascade_spans))
    rows = [sequences.index(sequence) for sequence in step.scheduled_tokens]
    return [(start, end, sorted(rows[r] for r in own)) for start, end, own in step.cascade_spans]


def test_every_group_gets_a_span():
    prompts = [tokens(160, i % 3) + tokens(20, 10 + i) for i in range(7)] + [tokens(200, 9)]
    assert widest_spans(prompts) == [(0, 160, [0, 3, 6]), (0, 160, [1, 4]), (0, 160, [2, 5])]


def test_groups_within_a_group_get_spans_that_run_on():
    prompts = [tokens(512, 0) + tokens(128, 1 + i % 2) + tokens(20, 10 + i) for i in range(4)]
    assert widest_spans(prompts) == [(0, 512, [0, 1, 2, 3]), (512, 640, [0, 2]), (512, 640, [1, 3])]


def test_one_row_with_a_short_share_does_not_cut_the_others_span():
    prompts = [tokens(512, 0) + tokens(20, 10 + i) for i in range(8)]
    assert widest_spans([*prompts, tokens(128, 0) + tokens(40, 1)]) == [(0, 512, [*range(8)])]


def test_a_short_prefix_gets_no_span():
    assert widest_spans([tokens(64, 0) + tokens(100, 10 + i) for i in range(8)]) == []


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_a_prefix_that_many_bring_at_once_is_computed_once(depth):
    simulation = Simulation(max_batch_tokens=64, depth=depth)
    requests = [simulation.add(tokens(160, 0) + tokens(8, 1 + i), 1) for i in range(5)]
    simulation.finish()
    assert sum(sum(step.scheduled_tokens.values()) for step in simulation.steps) == 160 + 5 * 8
    assert all(request.output == request.expected for request in requests)


def test_those_who_wait_for_a_prefix_go_on_when_its_maker_is_cancelled():
    simulation = Simulation(max_batch_tokens=32)
    maker, waiter = (simulation.add(tokens(160, 0), 3) for _ in range(2))
    simulation.advance()
    simulation.cancel(maker)
    simulation.finish()
    assert waiter.output == waiter.expected


def test_a_long_prompt_keeps_steps_near_the_target_while_others_decode():
    simulation = roomy(step_target_seconds=0.08)
    streams = [simulation.add(tokens(4, seed), 60) for seed in range(4)]
    simulation.run_until(lambda: streams[-1].output)
    long = simulation.add(tokens(12_000, 9), 1)
    simulation.run_until(lambda: long.state.has_ended)
    sizes = [sum(step.scheduled_tokens.values()) for step in simulation.steps]
    assert STEP_SECONDS + TOKEN_SECONDS * max(sizes) <= 0.08
    assert max(sizes) == 640, "the largest multiple of 128 within the target"
    assert all(all(scheduled(simulation, stream)) for stream in streams)


def test_a_backlog_of_prompts_gets_whole_steps():
    simulation = roomy(step_target_seconds=0.08)
    for seed in range(10):
        simulation.add(tokens(1000, seed), 4)
    simulation.finish()
    assert [sum(step.scheduled_tokens.values()) for step in simulation.steps[:2]] == [2048, 2048]


def test_prompts_advance_when_no_step_can_meet_the_target():
    simulation = roomy(step_target_seconds=STEP_SECONDS / 2)
    stream = simulation.add(tokens(4, 0), 200)
    simulation.run_until(lambda: len(stream.output) > 2)
    prompt = simulation.add(tokens(640, 1), 1)
    simulation.run_until(lambda: prompt.state.has_ended)
    assert [count for count in scheduled(simulation, prompt) if count] == [64] * 10


@pytest.mark.parametrize(("brief_seconds", "depth"), [(0.005, 2), (0.02, 3), (0.04, 4)])
def test_brief_decodes_get_more_steps_in_flight(brief_seconds, depth):
    """The fake worker's steps take a little over 0.01 s."""
    simulation = Simulation(max_batch_tokens=16, brief_step_seconds=brief_seconds)
    request, depths = simulation.add(tokens(100, 0), 20), {False: set(), True: set()}
    while not request.usage:
        while step := simulation.plan():
            depths[bool(step.prefill_rows)].add(simulation.planner.num_steps_in_flight)
        simulation.advance()
    assert (max(depths[True]), max(depths[False])) == (2, depth)
    assert request.output == request.expected
