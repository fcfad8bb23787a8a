"""Random traffic against the planner. The invariants are in Simulation, FakeWorker and Request.

To hunt for bugs, set PLANNER_EXAMPLES to some thousands. Each such run draws new examples.
"""

import os
import sys
from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
)

from scheduler_service.batching import cascade, queues
from scheduler_service.batching.budget import CHUNKING
from scheduler_service.batching.fairness import Share
from scheduler_service.peft.cache import cache
from tests.scheduler_service.batching import traffic
from tests.scheduler_service.batching.fake_model import VOCAB_SIZE
from tests.support.machines import run_machine

NUM_EXAMPLES = {"max-utilization": 140, "guaranteed-no-evict": 55, "static-batch": 55}
NUM_HUNTING_EXAMPLES = int(os.environ.get("PLANNER_EXAMPLES", 0))
SETTINGS = {
    *(f"depth {depth}" for depth in range(1, 5)),
    *(f"chunking {name}" for name in CHUNKING),
    *("1 groups", "2 groups", "adapters on", "adapters off"),
}
EVENTS = {
    "adapter load",
    "cancel while running",
    "cancel while waiting",
    "context held from a request",
    "copy",
    "draining block",
    "eviction",
    "failed row",
    "failover while running",
    "failover while waiting",
    "flood",
    "fork",
    "fork with no slot",
    "hold with a step in flight",
    "idle expiry",
    "logit rows at the limit",
    "overtaking",
    "preemption of a held beam",
    "prefix hit",
    "resample while running",
    "resample while waiting",
    "resume",
    "run of tokens",
    "scored tokens at the limit",
    "cascade span",
    "stale result",
    "step of several tenants",
    "stuck row",
    "turn moved up",
    "turn with an adapter moved up",
}
# These need more examples than the other policies get, or never happen under them.
RARE_EVENTS = {
    "cancel while held",
    "cancel while parked",
    "first waits for blocks",
    "preemption among tenants",
    "preemption under a higher priority",
    "resume of scoring",
    "resume with edited logits",
    "stop inside a run",
}
# More than can end while those that were there first run out.
_MAX_OVERTAKERS = 150

# Hypothesis favours small integers, and would seldom fill a pool with them. A seeded generator
# draws each request's shape evenly.
generators = st.randoms(use_true_random=True)


class PlannerMachine(RuleBasedStateMachine):
    def __init__(self, policy, events, monkeypatch):
        super().__init__()
        self.policy = policy
        self.events = events
        self.monkeypatch = monkeypatch
        self.simulation = None

    @initialize(random=generators)
    def start(self, random):
        # Small enough that these short runs reach each bound.
        self.monkeypatch.setattr(cache, "PATIENCE_STEPS", random.choice([0, 2, 32]))
        self.monkeypatch.setattr(cache, "LOOKAHEAD", random.choice([3, 512]))
        self.monkeypatch.setattr(queues, "IDLE_TICKS", random.choice([0, 0, 1]))
        self.monkeypatch.setattr(cascade, "_MIN_SPAN_TOKENS", 1)
        self.monkeypatch.setattr(cascade, "_ROW_COST_TOKENS", 0.25)
        self.simulation = simulation = traffic.random_simulation(random, self.policy)
        self.random = random
        self.events[f"depth {simulation.limits.pipeline_depth}"] += 1
        self.events[f"chunking {simulation.limits.chunking_policy}"] += 1
        self.events[f"{len(simulation.kv.pools)} groups"] += 1
        self.events["adapters on" if simulation.cache else "adapters off"] += 1
        self.arrive(3, random)

    @rule(count=st.integers(1, 3), random=generators)
    def arrive(self, count, random):
        for _ in range(count):
            traffic.add_random_request(random, self.simulation)

    @precondition(lambda self: self.simulation.live)
    @rule(random=generators)
    def cancel(self, random):
        planner = self.simulation.planner
        parked = sorted(planner.queues.parked, key=lambda sequence: sequence.scheduling_order)
        sequences = random.choice(
            [s for s in (planner.queues.running, planner.queues.waiting, parked) if s]
        )
        self.simulation.cancel(self.simulation.live[random.choice(sequences).stats])

    @rule()
    def plan(self):
        self.simulation.plan()

    @precondition(lambda self: self.simulation.worker.in_flight)
    @rule()
    def deliver(self):
        self.simulation.deliver()

    @rule(random=generators)
    def keep_up(self, random):
        for _ in range(random.randint(1, 8)):
            self.simulation.advance()

    @rule(random=generators)
    def stumble_on(self, random):
        """Clients, loads and the clock each act or not, in any order."""
        simulation = self.simulation
        for _ in range(random.randint(1, 16)):
            simulation.plan()
            if simulation.worker.in_flight and random.random() < 0.6:
                simulation.deliver()
            if simulation.pages.loads and random.random() < 0.5:
                simulation.end_load(random.choice(simulation.pages.loads))
            if random.random() < 0.2:
                simulation.tick()
            if random.random() < 0.02:
                simulation.fail_over(random.choice([1, simulation.kv.tokens_per_block]))
            if simulation.live and random.random() < 0.04:
                self.cancel(random)
            for request in list(simulation.live.values()):
                if request.questions and random.random() < 0.3:
                    simulation.answer(request, random.randrange(len(request.questions)))
                if random.random() < 0.2:
                    request.read()

    def teardown(self):
        # After a failure, a second one from here would hide the first.
        if self.simulation and not sys.exception():
            if self.simulation.live and self.random.random() < 0.4:
                self._flood(self.random)
            self.simulation.finish()
            self.events.update(self.simulation.events)

    def _flood(self, random):
        """The first in scheduling order ends, though the queue never runs out.

        The flood is of its own priority, or else another tenant's, of the highest.
        """
        simulation = self.simulation
        first = min(simulation.live.values(), key=lambda request: request.sequence.scheduling_order)
        priority = first.wish.priority
        for request in list(simulation.live.values()) if simulation.cache else []:
            # It may hold the room for the first's adapter, and the flood may rightly starve it.
            if request.wish.priority < priority:
                simulation.cancel(request)
        wishes = traffic.random_wishes(random, simulation)
        # So light that the first's tenant is soon owed a turn, whatever it has had.
        is_foreign = len(simulation.shares) > 1 and random.random() < 0.5
        share, priority = (Share("flood", 0.1), 1) if is_foreign else (first.wish.share, priority)
        wishes |= {"priority": priority, "share": share}
        length = random.randint(1, min(simulation.max_model_len - 2, 6))
        num_added = 0

        def has_ended():
            nonlocal num_added
            waiting = simulation.planner.queues.waiting
            while sum((s.share, s.priority) == (share, priority) for s in waiting) < 3:
                simulation.add(random.choices(range(VOCAB_SIZE), k=length), 2, **wishes)
                num_added += 1
            if any(s.stats is first.state.stats for s in simulation.planner.queues.running):
                num_added = 0
            assert num_added < _MAX_OVERTAKERS, "a request starves"
            return first.state.has_ended

        simulation.run_until(has_ended)
        self.events["flood"] += 1


@pytest.mark.parametrize("policy", NUM_EXAMPLES)
def test_every_request_ends_with_its_undisturbed_output_and_nothing_leaks(policy, monkeypatch):
    events = Counter()
    run_machine(
        lambda: PlannerMachine(policy, events, monkeypatch),
        events,
        SETTINGS | EVENTS | (RARE_EVENTS if policy == "max-utilization" else set()),
        num_examples=NUM_HUNTING_EXAMPLES or NUM_EXAMPLES[policy],
        num_steps=20,
        is_hunting=bool(NUM_HUNTING_EXAMPLES),
    )
