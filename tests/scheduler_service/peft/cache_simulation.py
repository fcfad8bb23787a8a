"""The real planner and adapter cache around fake pages, checked after every move."""

from array import array
from collections import Counter, deque
from pathlib import Path

from octavo_api.block_hash import root_hash
from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1.kv_pb2 import CacheGroup
from octavo_api.wire.columns import unpack_ints
from scheduler_service.adapter import Adapter
from scheduler_service.batching.planner import Planner, PlannerLimits
from scheduler_service.batching.policies import POLICIES
from scheduler_service.batching.sequence import Sampling, Sequence
from scheduler_service.engine.step_codec import decode_result, encode_step
from scheduler_service.kv.manager import KvManager
from scheduler_service.kv.sequence_blocks import SequenceBlocks
from scheduler_service.peft.cache.cache import AdapterCache
from tests.scheduler_service.batching.fake_model import Script, undisturbed_run
from tests.scheduler_service.batching.fake_worker import FakeWorker

TOKENS_PER_BLOCK = 2
# Far more than any test's requests need, so reaching it means a livelock.
_MAX_MOVES = 5000


def make_adapter(name, num_pages=1):
    return Adapter(name.encode().hex().ljust(64, "0"), Path(name), 0, 1, num_pages)


class FakePages:
    """A worker's caches. A load's targets hold rubbish from its start until it has finished."""

    def __init__(self):
        self.loads = []
        self.steps = deque()  # the places that each step in flight reads
        self._contents = {}

    def start_load(self, load):
        targets = set(_targets(load))
        assert not any(targets & step for step in self.steps), "a load overwrites a step's pages"
        for other in self.loads:
            assert not targets & {*_targets(other), *_host(other)}, "a load overwrites another's"
        if load.device:
            self._check(load.adapter, _host(load))
        self._contents |= dict.fromkeys(targets)
        self.loads.append(load)

    def end_load(self, load, is_written):
        self.loads.remove(load)
        if is_written:
            pages = _device(load.device.pages) if load.device else _host(load)
            self._contents |= zip(pages, _parts(load.adapter), strict=True)
            if load.device:
                self._contents["slot", load.device.slot] = list(load.device.pages)

    def read(self, adapter, slot):
        table = self._contents.get(("slot", slot))
        assert table, "a step reads a slot that is not loaded"
        self._check(adapter, _device(table))
        return {("slot", slot), *_device(table)}

    def _check(self, adapter, pages):
        assert [self._contents.get(page) for page in pages] == _parts(adapter), "the wrong pages"


def _parts(adapter):
    return [(adapter.digest, index) for index in range(adapter.num_pages)]


def _host(load):
    return [("host", page) for page in load.host.pages]


def _device(pages):
    return [("device", page) for page in pages]


def _targets(load):
    return [("slot", load.device.slot), *_device(load.device.pages)] if load.device else _host(load)


class CacheSimulation:
    def __init__(
        self,
        *,
        host_pages=8,
        device_pages=8,
        device_slots=8,
        num_blocks=256,
        max_batch_size=8,
        max_batch_tokens=16,
        depth=2,
        policy="max-utilization",
    ):
        limits = PlannerLimits(max_batch_size, max_batch_tokens, depth)
        root = root_hash(b"weights", "float32", TOKENS_PER_BLOCK)
        self.kv = KvManager(
            root, TOKENS_PER_BLOCK, [CacheGroup(num_blocks=num_blocks)], KvCacheSettings()
        )
        self.cache = AdapterCache(host_pages, device_pages, device_slots)
        self.planner = Planner(self.kv, limits, POLICIES[policy], self.cache)
        self.worker = FakeWorker(limits, TOKENS_PER_BLOCK, [CacheGroup(num_blocks=num_blocks)])
        self.pages = FakePages()
        self.max_model_len = num_blocks * TOKENS_PER_BLOCK
        self.live = {}  # each sequence's remaining (token, log-probability) pairs
        self.completed = set()
        self.num_steps = 0
        self.events = Counter()
        self._started = set()
        self._rows = {}  # by slot, as the wire told the worker: its adapter and adapter slot
        self._adapters = []  # by seed

    def add(self, adapter, max_tokens=2, prompt=(1, 2, 3), stop_after=None):
        digest = adapter.digest if adapter else ""
        sequence = Sequence(
            array("i", prompt),
            len(prompt),
            len(prompt) + max_tokens,
            Sampling(seed=len(self._adapters)),
            SequenceBlocks(adapter_digest=digest),
            adapter=adapter,
        )
        # The fake KV then depends on the adapter, so a block shared across two shows.
        script = Script(salt=digest)
        self.worker.scripts.append(script)
        self._adapters.append(adapter)
        self.live[sequence] = deque(undisturbed_run(script, prompt, stop_after or max_tokens))
        self.planner.queues.add(sequence)
        return sequence

    def cancel(self, sequence):
        is_loading = any(load.adapter == sequence.adapter for load in self.pages.loads)
        self.events["cancel while loading"] += is_loading
        self.events["cancel while paused"] += sequence in self.paused()
        self.events["cancel in flight"] += sequence.num_steps_in_flight > 0
        self._remove(sequence)
        self._check()

    def prefetch(self, adapter):
        before = set(self.cache.host.residents)
        if load := self.cache.prefetch(adapter):
            self.events["prefetch"] += 1
            self.pages.start_load(load)
        assert before <= set(self.cache.host.residents), "a prefetch evicted"
        self._check()

    def reset_device(self):
        host, device = list(self.cache.host.residents), len(self.cache.device.residents)
        num_dropped = self.cache.reset_device()
        assert num_dropped == device - len(self.cache.device.residents)
        assert host == list(self.cache.host.residents), "a reset changed the host"
        self.events["reset"] += num_dropped
        self._check()
        return num_dropped

    def end_load(self, load, fails=False):
        self.events["load out of order"] += load is not self.pages.loads[0]
        self.pages.end_load(load, is_written=not fails)
        if fails:
            self.events["failed device load" if load.device else "failed host load"] += 1
            waiters = {sequence for sequence in self.live if sequence.adapter == load.adapter}
            failed = self.cache.fail_load(load)
            assert Counter(failed) == Counter(waiters), "a load fails only its own requests"
            for sequence in failed:
                self._remove(sequence)
        else:
            self.cache.finish_load(load)
        self._check()

    def plan(self):
        tiers = {"host": self.cache.host, "device": self.cache.device}
        before = {name: set(tier.residents) for name, tier in tiers.items()}
        step = self.planner.plan()
        for name, tier in tiers.items():
            self.events[f"{name} eviction"] += len(before[name] - set(tier.residents))
        if step:
            self._send(encode_step(step, fencing_token=1))
            self.events["resume"] += len(self._started.intersection(step.new_sequences))
            self._started.update(step.new_sequences)
        for load in self.cache.take_loads():
            self.pages.start_load(load)
        assert self.pages.steps or self.pages.loads or not self.live, "a deadlock"
        self._check()
        return step

    def deliver(self):
        self.pages.steps.popleft()
        _, outputs = self.planner.reconcile(decode_result(self.worker.answer()))
        for sequence, token_ids, logprobs, *_ in outputs:
            remaining = self.live[sequence]
            assert (*token_ids, *logprobs) == remaining.popleft(), "not the undisturbed output"
            if not remaining:
                self.completed.add(sequence)
                self._remove(sequence)
        self._check()

    def advance(self, finishes_loads=True):
        while self.plan():
            pass
        while finishes_loads and self.pages.loads:
            self.end_load(self.pages.loads[0])
        if self.pages.steps:
            self.deliver()

    def run_until(self, condition, finishes_loads=True):
        for _ in range(_MAX_MOVES):
            if condition():
                return
            self.advance(finishes_loads)
        raise AssertionError("the requests make no progress")

    def serve(self, *adapters):
        """Runs one request for each adapter, one after another."""
        for adapter in adapters:
            sequence = self.add(adapter)
            self.run_until(lambda own=sequence: own in self.completed and not self.pages.steps)

    def finish(self):
        """Runs every request to its end. Nothing may then be held."""
        self.run_until(lambda: not (self.live or self.pages.steps or self.pages.loads))
        assert not self.planner.queues.running and not self.planner.queues.waiting, (
            "a sequence leaked"
        )
        assert self.kv.pools[0].num_free == self.kv.pools[0].num_blocks, "a block leaked"
        self.cache.reset_device()
        status = self.cache.status()
        assert status.num_held == 0, "an adapter is still held"
        assert status.device.num_free_pages == status.device.num_pages, "a device page is held"
        for adapter in filter(None, self._adapters):
            residency = self.cache.residency(adapter.digest)
            assert residency is None or residency.is_on_host, "an uncached task is remembered"

    def paused(self):
        return [sequence for sequence in self.planner.queues.waiting if sequence in self._started]

    def _remove(self, sequence):
        del self.live[sequence]
        self.planner.queues.remove(sequence)

    def _send(self, message):
        self.worker.submit(message)
        self.num_steps += 1
        for new in message.new_sequences:
            adapter = self._adapters[new.seed]
            assert new.HasField("adapter_slot") == bool(adapter)
            self._rows[new.slot] = (adapter, new.adapter_slot)
        rows = [self._rows[slot] for slot in unpack_ints(message.slots).tolist()]
        self.events["mixed step"] += len({adapter for adapter, _ in rows} - {None}) > 1
        self.pages.steps.append(set().union(*(self.pages.read(*row) for row in rows if row[0])))

    def _check(self):
        host, device = self.cache.host, self.cache.device
        host.check()
        device.check()
        assert all(map(host.has_loaded, device.residents)), "on the device but not the host"
        for sequence in self.paused():
            if adapter := sequence.adapter:
                assert host.has_loaded(adapter.digest), "a paused task left the host"
                self.events["paused off the device"] += adapter.digest not in device.residents
        held = {sequence.adapter for sequence in self.live} - {None}
        assert self.cache.status().num_held == len(held), "holds are miscounted"
