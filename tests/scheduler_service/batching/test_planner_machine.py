"""Random traffic against the planner. The invariants are in Simulation and FakeWorker."""

import sys
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from octavo_api.limits import MAX_PIPELINE_DEPTH
from tests.scheduler_service.batching.fake_worker import VOCAB_SIZE
from tests.scheduler_service.batching.simulation import Simulation

NUM_EXAMPLES = {"max-utilization": 150, "guaranteed-no-evict": 50, "static-batch": 40}
EVENTS = {
    "cancel while running",
    "cancel while waiting",
    "draining block",
    "eviction",
    "failed row",
    "prefix hit",
    "run of tokens",
    "stale result",
    "stop inside a run",
}
PREEMPTION_EVENTS = {"oldest waits for blocks", "preemption", "resume"}

# Hypothesis favours small integers, and would seldom fill a pool with them. A seeded generator
# draws each request's shape evenly.
generators = st.randoms(use_true_random=True)


class PlannerMachine(RuleBasedStateMachine):
    def __init__(self, policy, events):
        super().__init__()
        self.policy = policy
        self.events = events
        self.simulation = None

    @initialize(random=generators)
    def start(self, random):
        depth, num_groups = random.randint(1, 4), random.randint(1, 2)
        self.simulation = Simulation(
            group_sizes=[random.randint(3, 16) for _ in range(num_groups)],
            tokens_per_block=random.choice([1, 2, 4]),
            max_batch_size=random.choice([1, 2, 4, 8, 8]),
            max_batch_tokens=random.choice([1, 3, 4, 8, 16]),
            depth=depth,
            policy=self.policy,
            seed=random.getrandbits(32),
        )
        self.events[f"depth {depth}"] += 1
        self.events[f"{num_groups} groups"] += 1
        self.arrive(3, random)

    @rule(count=st.integers(1, 4), random=generators)
    def arrive(self, count, random):
        simulation = self.simulation
        for _ in range(count):
            prompt = self._prompt(random)
            room = simulation.max_model_len - len(prompt)
            max_tokens = random.choice([room, random.randint(1, room)])
            fails = random.random() < 0.15
            simulation.add(
                prompt,
                max_tokens,
                stop_id=random.choice([None, None, random.randrange(VOCAB_SIZE)]),
                max_in_flight=random.choice([1, 2, MAX_PIPELINE_DEPTH, MAX_PIPELINE_DEPTH]),
                salt=random.choice(["", "", "tenant"]),
                variant=random.randrange(2),
                max_step_tokens=min(
                    random.choice([1, 1, 2, 4]), simulation.limits.max_batch_tokens
                ),
                falls_short=random.random() < 0.4,
                fails_at=random.randrange(len(prompt) + max_tokens - 1) if fails else None,
            )

    @precondition(lambda self: self.simulation.live)
    @rule(random=generators)
    def cancel(self, random):
        self.simulation.cancel(random.choice(list(self.simulation.live.values())))

    @rule()
    def plan(self):
        self.simulation.plan()

    @precondition(lambda self: self.simulation.worker.in_flight)
    @rule()
    def deliver(self):
        self.simulation.deliver()

    @rule(num_steps=st.integers(1, 8))
    def keep_up(self, num_steps):
        for _ in range(num_steps):
            self.simulation.advance()

    def teardown(self):
        # After a failure, a second one from here would hide the first.
        if self.simulation and not sys.exception():
            self.simulation.finish()
            self.events.update(self.simulation.events)

    def _prompt(self, random):
        """Often it begins as an earlier request does, and may run on into that one's output."""
        longest = self.simulation.max_model_len - 1
        length = random.randint(1, random.choice([longest, max(longest // 4, 1)]))
        shared = []
        if self.simulation.requests and random.random() < 0.7:
            earlier = random.choice(self.simulation.requests).sequence.token_ids
            shared = list(earlier[: random.choice([length, random.randint(0, length)])])
        return shared + [random.randrange(VOCAB_SIZE) for _ in range(length - len(shared))]


@pytest.mark.parametrize("policy", NUM_EXAMPLES)
def test_every_request_ends_with_its_undisturbed_output_and_no_block_leaks(policy):
    events = Counter()
    run_state_machine_as_test(
        lambda: PlannerMachine(policy, events),
        settings=settings(
            max_examples=NUM_EXAMPLES[policy],
            stateful_step_count=25,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=[HealthCheck.too_slow],
        ),
    )
    expected = EVENTS | {"1 groups", "2 groups"} | {f"depth {depth}" for depth in range(1, 5)}
    if policy == "max-utilization":
        expected |= PREEMPTION_EVENTS
    assert not expected - set(+events), "the traffic never caused these"
