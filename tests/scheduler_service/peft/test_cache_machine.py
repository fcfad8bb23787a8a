"""Random traffic against the adapter cache. The invariants are in CacheSimulation."""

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

from scheduler_service.peft.cache import cache
from tests.scheduler_service.peft.cache_simulation import CacheSimulation, make_adapter
from tests.support.machines import run_machine

NUM_EXAMPLES = {"max-utilization": 80, "guaranteed-no-evict": 25, "static-batch": 25}
EVENTS = {
    "cancel in flight",
    "cancel while loading",
    "device eviction",
    "failed device load",
    "failed host load",
    "host eviction",
    "load out of order",
    "prefetch",
    "reset",
}
PREEMPTION_EVENTS = {"cancel while paused", "mixed step", "paused off the device", "resume"}

generators = st.randoms(use_true_random=True)


class CacheMachine(RuleBasedStateMachine):
    def __init__(self, policy, events, monkeypatch):
        super().__init__()
        self.policy = policy
        self.events = events
        self.monkeypatch = monkeypatch
        self.simulation = None

    @initialize(random=generators)
    def start(self, random):
        # Small enough that these short runs reach both bounds.
        self.monkeypatch.setattr(cache, "PATIENCE_STEPS", random.choice([0, 2, 32]))
        self.monkeypatch.setattr(cache, "LOOKAHEAD", random.choice([3, 512, 512]))
        host_pages, device_pages = random.randint(2, 8), random.randint(2, 6)
        depth = random.randint(1, 4)
        self.simulation = CacheSimulation(
            host_pages=host_pages,
            device_pages=device_pages,
            device_slots=random.choice([1, 2, 3, 3]),
            num_blocks=random.randint(6, 12),
            max_batch_size=random.choice([1, 3, 8, 8]),
            max_batch_tokens=random.choice([2, 8, 16]),
            depth=depth,
            policy=self.policy,
        )
        largest = min(host_pages, device_pages)
        self.adapters = [
            make_adapter(name, random.choice([1, random.randint(1, largest)])) for name in "abcde"
        ]
        self.events[f"depth {depth}"] += 1
        self.arrive(4, random)
        self.simulation.plan()

    @rule(count=st.integers(1, 4), random=generators)
    def arrive(self, count, random):
        for _ in range(count):
            prompt = [random.randrange(2) for _ in range(random.randint(1, 4))]
            max_tokens = self.simulation.max_model_len - len(prompt)
            stop_after = random.choice([None, random.randint(1, max_tokens)])
            adapter = random.choice([None, *self.adapters])
            self.simulation.add(adapter, max_tokens, prompt, stop_after)

    @precondition(lambda self: self.simulation.live)
    @rule(random=generators)
    def cancel(self, random):
        self.simulation.cancel(random.choice(list(self.simulation.live)))

    @precondition(lambda self: self.simulation.paused())
    @rule(random=generators)
    def cancel_paused(self, random):
        self.simulation.cancel(random.choice(self.simulation.paused()))

    @rule()
    def plan(self):
        self.simulation.plan()

    @precondition(lambda self: self.simulation.pages.steps)
    @rule()
    def deliver(self):
        self.simulation.deliver()

    @precondition(lambda self: self.simulation.pages.loads)
    @rule(random=generators)
    def end_load(self, random):
        load = random.choice(self.simulation.pages.loads)
        self.simulation.end_load(load, fails=random.random() < (0.5 if load.device else 0.2))
        self.simulation.plan()

    @rule(random=generators)
    def prefetch(self, random):
        self.simulation.prefetch(random.choice(self.adapters))

    @rule()
    def reset_device(self):
        self.simulation.reset_device()

    @rule(random=generators)
    def keep_up(self, random):
        for _ in range(random.randint(1, 12)):
            self.simulation.advance(finishes_loads=random.random() < 0.6)

    def teardown(self):
        # After a failure, a second one from here would hide the first.
        if self.simulation and not sys.exception():
            self.simulation.finish()
            self.events.update(self.simulation.events)


@pytest.mark.parametrize("policy", NUM_EXAMPLES)
def test_steps_read_their_own_pages_and_every_request_ends(policy, monkeypatch):
    events = Counter()
    expected = EVENTS | {f"depth {depth}" for depth in range(1, 5)}
    if policy == "max-utilization":
        expected |= PREEMPTION_EVENTS
    run_machine(
        lambda: CacheMachine(policy, events, monkeypatch),
        events,
        expected,
        NUM_EXAMPLES[policy],
        35,
    )
