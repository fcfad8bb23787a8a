"""Planning for a worker whose first stage never sees the picks."""

from collections import Counter

import pytest

from tests.scheduler_service.batching import traffic
from tests.scheduler_service.batching.conversation_simulation import ConversationSimulation
from tests.scheduler_service.batching.simulation import Simulation
from tests.scheduler_service.batching.test_planner_machine import PlannerMachine
from tests.support.machines import run_machine


class Staged(Simulation):
    def __init__(self, num_stages=2, **settings):
        super().__init__(**settings, num_stages=num_stages)

    def _send(self, step):
        for sequence in step.scheduled_tokens:
            num_known = sequence.num_scheduled - step.drafts.get(sequence, 0)
            assert num_known <= len(sequence.token_ids), "a token is not yet known"
        super()._send(step)

    def _is_due(self, sequence):
        is_spread = sequence.is_decode and (self._unanswered or len(self.live) > 1)
        return super()._is_due(sequence) and not is_spread


class StagedConversations(ConversationSimulation, Staged):
    pass


def fill(simulation):
    while simulation.plan():
        pass


@pytest.mark.parametrize(("num_stages", "num_decodes"), [(2, 8), (3, 7), (4, 4)])
def test_decodes_are_spread_so_that_every_stage_has_a_step(num_stages, num_decodes):
    simulation = Staged(num_stages, depth=num_stages + 1)
    for index in range(num_decodes):
        simulation.add([index] * 3, 30)
    for turn in range(20):
        fill(simulation)
        if turn > 1:
            in_flight = simulation.steps[-simulation.planner.num_steps_in_flight :]
            sizes = [len(step.scheduled_tokens) for step in in_flight]
            assert len(sizes) >= num_stages and sum(sizes) == num_decodes
            assert max(sizes) == -(-num_decodes // num_stages)
        simulation.deliver()
    simulation.finish()


def test_no_decode_starves_when_each_result_is_back_before_the_next_step():
    simulation = Staged(depth=3)
    last = [simulation.add([index + 1] * 3, 60) for index in range(4)][-1]
    for _ in range(40):
        simulation.plan()
        simulation.deliver()
    assert last.state.local.num_generated > 5


def test_random_traffic_ends_with_its_undisturbed_output(monkeypatch):
    monkeypatch.setattr(traffic, "ConversationSimulation", StagedConversations)
    events = Counter()
    run_machine(
        lambda: PlannerMachine("max-utilization", events, monkeypatch),
        events,
        {"resume", "fork", "stale result"},
        num_examples=25,
        num_steps=20,
    )
