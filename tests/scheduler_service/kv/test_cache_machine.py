"""Random traffic against all of the KV cache. CacheSimulation and FakeTiers hold the invariants.

To hunt for bugs, set CACHE_EXAMPLES to some thousands. Each such run draws new examples.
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

from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1.kv_pb2 import CACHE_KIND_EMPTY, CACHE_KIND_STATE, CacheGroup
from scheduler_service.batching import resources
from scheduler_service.batching.budget import CHUNKING
from scheduler_service.batching.policies import POLICIES
from scheduler_service.kv.kinds import state
from tests.scheduler_service.batching import traffic
from tests.scheduler_service.batching.fake_model import VOCAB_SIZE
from tests.scheduler_service.kv.cache_simulation import CacheSimulation
from tests.support.machines import run_machine

NUM_EXAMPLES = {False: 50, True: 25}  # by whether the model has recurrent state
NUM_HUNTING_EXAMPLES = int(os.environ.get("CACHE_EXAMPLES", 0))
EVENTS = {
    *("public hit", "hit past a window"),
    *("pin", "pin refused", "pin expired", "pin ended for room", "unpin", "reset"),
    *("eviction", "offload", "onboarding", "host eviction", "save", "load"),
    *("late reader", "gap", "preemption", "fork"),
}
PARTIAL_EVENTS = {"part of a block copied", "part of a block taken over"}
STATE_EVENTS = {f"snapshot {what}" for what in ("saved", "restored", "evicted", "onboarded")}

generators = st.randoms(use_true_random=True)


def random_group(random, size, has_host):
    window = random.choice([0, 0, 1, size, random.randint(2, 3 * size)])
    return CacheGroup(
        num_blocks=random.randint(4, 16),
        num_host_blocks=random.choice([2, 8, 32, 64]) * has_host,
        window_tokens=window,
        sink_tokens=random.choice([0, 0, 1, size + 1]) if window else 0,
    )


def random_groups(random, size, has_host, has_state):
    groups = [random_group(random, size, has_host) for _ in range(random.randint(1, 3))]
    if not has_state:
        return groups
    if random.random() < 0.3:
        groups = [CacheGroup(kind=CACHE_KIND_EMPTY, num_blocks=random.randint(4, 16))]
    snapshots = CacheGroup(
        kind=CACHE_KIND_STATE,
        window_tokens=size + 1,
        num_blocks=random.choice([1, 2, 4, 16]),
        num_host_blocks=random.choice([1, 4, 32]) * has_host,
    )
    return [*groups[:2], snapshots]


def random_simulation(random, has_state):
    size, has_host = random.choice([1, 2, 4, 4]), random.random() < 0.7
    return CacheSimulation(
        random_groups(random, size, has_host, has_state),
        size,
        KvCacheSettings(
            partial_reuse=random.random() < 0.85,
            copy_on_partial_reuse=random.random() < 0.6,
            kv_pin_share=random.choice([0.25, 0.9]),
            kv_event_tokens=True,
        ),
        has_connector=has_host and random.random() < 0.6,
        public_ids=random.choices(range(VOCAB_SIZE), k=random.choice([0, 2 * size + 1])),
        max_batch_size=random.choice([1, 2, 4, 8]),
        max_batch_tokens=random.choice([1, 3, 8, 16]),
        depth=random.randint(1, 4),
        policy=random.choice([*POLICIES, "max-utilization"]),
        seed=random.getrandbits(32),
        has_drafts=random.random() < 0.2,
        shares=traffic.random_shares(random),
        chunking_policy=random.choice(list(CHUNKING)),
    )


def random_retention(random):
    priority = random.choice([0, 29, 35, 80, 100])
    return {"priority": priority, "duration_ms": random.choice([0, 1000, 5000])}


def add_random_request(random, simulation):
    prompt = traffic.random_prompt(random, simulation)
    wishes = traffic.random_wishes(random, simulation)
    if random.random() < 0.3:
        prompt = [*simulation.public_ids, *prompt][: len(prompt)]
    options = wishes["kv_cache"] = {}
    wishes["secret"] = wishes.pop("salt")
    if simulation.kv.kind(state.StateCache):
        # A callback computes a token twice, which is refused for recurrent layers.
        wishes.pop("has_callback", None)
    if simulation.requests and random.random() < 0.4:
        earlier = random.choice(simulation.requests[-6:])
        prompt, wishes["secret"] = earlier.prompt, earlier.wish.script.secret
    if random.random() < 0.7:
        # Scoring a prompt rules out reuse.
        wishes.pop("outputs", None)
    if random.random() < 0.3:
        end = random.randint(1, len(prompt))
        options["retention_ranges"] = [{"end": end, "retention": random_retention(random)}]
    if random.random() < 0.2:
        options["decode_retention"] = random_retention(random)
    if random.random() < 0.3 and "beam_widths" not in wishes and wishes.get("num_sequences") == 1:
        options["pin_ms"] = random.choice([1000, 5000])
    traffic.add_request(random, simulation, prompt, wishes)


class CacheMachine(RuleBasedStateMachine):
    def __init__(self, events, has_state, monkeypatch):
        super().__init__()
        self.has_state = has_state
        self.monkeypatch = monkeypatch
        self.events = events
        self.simulation = None

    @initialize(random=generators)
    def start(self, random):
        # Small enough that these short sequences take every kind of snapshot.
        self.monkeypatch.setattr(state, "SNAPSHOT_SPACING_TOKENS", random.choice([1, 3, 8]))
        self.monkeypatch.setattr(state, "OUTPUT_SPACING_TOKENS", random.choice([1, 3, 8]))
        self.monkeypatch.setattr(resources, "MIN_FORK_TOKENS", random.choice([1, 8]))
        self.monkeypatch.setattr(state, "PROMPT_TAIL_TOKENS", random.choice([1, 3]))
        self.simulation = random_simulation(random, self.has_state)
        if random.random() < 0.8:
            self.simulation.join_reader()
        self.arrive(3, random)

    @rule(count=st.integers(1, 3), random=generators)
    def arrive(self, count, random):
        for _ in range(count):
            add_random_request(random, self.simulation)

    @rule(random=generators)
    def take_turns(self, random):
        """Prompts come back after others have pushed them out."""
        for _ in range(random.randint(1, 3)):
            add_random_request(random, self.simulation)
            for _ in range(random.randint(1, 12)):
                self.simulation.advance()

    @rule(random=generators)
    def stumble_on(self, random):
        """The worker's steps, copies and calls each end or not, in any order."""
        simulation, tiers = self.simulation, self.simulation.tiers
        for _ in range(random.randint(1, 24)):
            simulation.plan()
            if simulation.worker.in_flight and random.random() < 0.6:
                simulation.deliver()
            if tiers.transfers and random.random() < 0.2:
                tiers.run_transfer()
            if tiers.due_calls and random.random() < 0.5:
                simulation.answer_call(random.choice(tiers.due_calls))
            if random.random() < 0.1:
                self.disturb(random)
            for request in list(simulation.live.values()):
                if request.questions and random.random() < 0.3:
                    simulation.answer(request)
                request.read()

    @rule(random=generators)
    def disturb(self, random):
        simulation, store = self.simulation, self.simulation.tiers.store
        match random.choice(["cancel", "cancel", "time", "time", "tick", "lose", "add", "reset"]):
            case "cancel" if simulation.live:
                simulation.cancel(random.choice(list(simulation.live.values())))
            case "time":
                simulation.pass_time(random.choice([0.5, 1, 4]))
            case "tick":
                simulation.tick()
            case "lose" if store:
                del store[random.choice(list(store))]
            case "add":
                add_random_request(random, simulation)
            case "reset" if random.random() < 0.5:
                simulation.reset()

    @precondition(lambda self: self.simulation.tiers.store)
    @rule(random=generators)
    def return_after_a_reset(self, random):
        """Only the connector's store still has the blocks."""
        simulation = self.simulation
        simulation.reset()
        for earlier in random.choices(simulation.requests, k=3):
            secret = earlier.wish.script.secret
            traffic.add_request(random, simulation, earlier.prompt, {"secret": secret})

    @precondition(lambda self: self.simulation.pins)
    @rule(random=generators)
    def unpin(self, random):
        self.simulation.unpin(random.choice(list(self.simulation.pins)))

    @rule(random=generators)
    def change_readers(self, random):
        readers = self.simulation.readers
        if len(readers) < random.randint(1, 2):
            self.simulation.join_reader()
        elif random.random() < 0.5:
            self.simulation.drop_reader()
        else:
            readers[-1].drops_next = True

    def teardown(self):
        if not self.simulation:
            return
        try:
            # After a failure, a second one from here would hide the first.
            if not sys.exception():
                self.simulation.finish()
                self.events.update(self.simulation.events)
        finally:
            self.simulation.close()


@pytest.mark.parametrize("has_state", [False, True], ids=["attention", "recurrent"])
def test_answers_never_change_and_a_reader_of_events_holds_the_exact_state(has_state, monkeypatch):
    events = Counter()
    run_machine(
        lambda: CacheMachine(events, has_state, monkeypatch),
        events,
        EVENTS | (STATE_EVENTS | {"state copied"} if has_state else PARTIAL_EVENTS),
        num_examples=NUM_HUNTING_EXAMPLES or NUM_EXAMPLES[has_state],
        num_steps=16,
        is_hunting=bool(NUM_HUNTING_EXAMPLES),
    )
