"""The planner's simulation, with windows, a host pool, a connector, pins and readers of events."""

import asyncio
from functools import wraps

from octavo import KvIndex
from octavo_api.block_hash import root_hash
from octavo_api.discovery.kv_index import KvEventError
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_ints
from scheduler_service.engine.block_traffic import BlockTraffic
from scheduler_service.events.feed import EventFeed
from scheduler_service.kv.manager import KvManager
from scheduler_service.kv.sequence_blocks import NO_BLOCK
from tests.scheduler_service.batching.fake_client import MODEL
from tests.scheduler_service.batching.simulation import Simulation
from tests.scheduler_service.kv.fake_tiers import FakeTiers

WORKER = "worker"


def in_its_loop(move):
    """The move runs in the simulation's loop, and then so does every task that it woke."""

    @wraps(move)
    def run(self, *arguments, **options):
        if self.loop.is_running():
            return move(self, *arguments, **options)

        async def main():
            result = move(self, *arguments, **options)
            await self.settle()
            return result

        return self.loop.run_until_complete(main())

    return run


class Reader:
    def __init__(self, feed):
        self.index = KvIndex()
        self.drops_next = self.has_gap = False
        self.task = asyncio.create_task(self._follow(feed))

    async def _follow(self, feed):
        with feed.subscribe() as subscription:
            while True:
                batch = await subscription.get()
                if self.drops_next:
                    self.drops_next, self.has_gap = False, True
                    continue
                try:
                    self.index.apply(batch)
                except KvEventError:
                    assert self.has_gap, "the events do not follow from each other"
                    subscription.resync()
                self.has_gap = False


class CacheSimulation(Simulation):
    def __init__(self, groups, tokens_per_block, settings, has_connector, public_ids, **options):
        self.loop = asyncio.new_event_loop()
        kv = KvManager(
            root_hash(MODEL.digest, MODEL.dtype, tokens_per_block, groups),
            tokens_per_block,
            groups,
            settings,
            max_step_tokens=options["max_batch_tokens"],
            has_connector=has_connector,
        )
        super().__init__(kv=kv, **options)
        self.settings, self.public_ids, self.has_connector = settings, public_ids, has_connector
        self.tiers = FakeTiers(self.worker, groups)
        self.traffic = BlockTraffic(self.tiers, 1, self.planner)
        self.feed = EventFeed()
        self.feed.open(WORKER, 1, kv)
        self.readers = []
        self.pins = {}  # by id: the tenant and the expiry
        self.now = 0.0
        self._pinners = []

    @property
    def is_quiet(self):
        return super().is_quiet and self.tiers.is_quiet and not self.kv.transfers.has_pending

    def close(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.loop.run_until_complete(asyncio.sleep(0))
        self.loop.close()

    @in_its_loop
    def add(self, prompt, max_tokens, **wishes):
        pairs = [*zip(prompt, self.public_ids, strict=False), (0, 1)]
        num_agreed = next(place for place, (own, public) in enumerate(pairs) if own != public)
        num_public = num_agreed - num_agreed % self.kv.tokens_per_block
        request = super().add(prompt, max_tokens, num_public_tokens=num_public, **wishes)
        if request.sequence.pin_seconds:
            self._pinners.append(request)
        return request

    cancel = in_its_loop(Simulation.cancel)
    answer = in_its_loop(Simulation.answer)
    deliver = in_its_loop(Simulation.deliver)
    tick = in_its_loop(Simulation.tick)

    @in_its_loop
    def plan(self):
        num_pins = len(self.kv.pins)
        step = super().plan()
        if not step:
            message = worker_pb2.StepRequest()
            self.traffic.add_transfers(message)
            self.tiers.receive(message)
        if len(self.kv.pins) < num_pins:
            self.events["pin ended for room"] += 1
            self.pins = dict(list(self.pins.items())[num_pins - len(self.kv.pins) :])
        return step

    @in_its_loop
    def answer_call(self, call):
        self.tiers.answer(call)

    def advance(self, serves_clients=True):
        super().advance(serves_clients)
        while self.tiers.transfers:
            self.tiers.run_transfer()
        for call in self.tiers.due_calls:
            self.answer_call(call)

    @in_its_loop
    def pass_time(self, seconds):
        self.now += seconds
        self.kv.refresh(self.now)
        for pin_id in [key for key, (_, expiry) in self.pins.items() if expiry <= self.now]:
            del self.pins[pin_id]
            self.events["pin expired"] += 1

    @in_its_loop
    def unpin(self, pin_id):
        tenant = self.pins.pop(pin_id)[0]
        assert not self.kv.pins.remove(tenant + "other", pin_id), "another tenant ended a pin"
        assert self.kv.pins.remove(tenant, pin_id), "a pin ended early"
        self.events["unpin"] += 1

    @in_its_loop
    def reset(self):
        self.kv.reset()
        self.pins = {}
        assert not self._state(), "a block outlived a reset"
        self.events["reset"] += 1

    @in_its_loop
    def join_reader(self):
        self.readers.append(Reader(self.feed))
        self.events["late reader"] += bool(self._state())

    @in_its_loop
    def drop_reader(self):
        self.readers.pop().task.cancel()

    def finish(self):
        self.run_until(lambda: not self.live and self.is_quiet)
        self.pass_time(3600)
        super().finish()
        groups = self.kv.groups
        assert all(g.host.num_free == g.host.num_blocks for g in groups), "a host block leaked"
        for group in groups:
            group.host.check([])
            self.events["offload"] += group.num_offloaded
            self.events["onboarding"] += group.num_onboarded
            self.events["host eviction"] += group.host.num_evictions
        for group in groups[len(self.kv.paged) :]:
            self.events["snapshot evicted"] += group.device.num_evictions
            self.events["snapshot onboarded"] += group.num_onboarded
        self.events["save"] += self.traffic.num_saved
        self.events["load"] += self.traffic.num_loaded

    async def settle(self):
        await self._run_tasks()
        self.feed.flush(WORKER)
        await self._run_tasks()
        self._check_pins()
        self._check_readers()

    async def _run_tasks(self):
        await asyncio.sleep(0)
        # asyncio has no public way to ask whether any task can run.
        while self.loop._ready:
            await asyncio.sleep(0)

    def _start(self, request):
        sequence, start = request.sequence, super()._start
        num_public_tokens = request.wish.script.num_public_tokens
        sequence.blocks.num_public_blocks = num_public_tokens // self.kv.tokens_per_block
        if self.has_connector and sequence.num_scored is None:
            self.traffic.load(sequence, lambda: request.state.has_ended or start(request))
        else:
            start(request)

    def _submit(self, message):
        self.traffic.add_transfers(message)
        self.tiers.receive(message)
        self.worker.submit(message)
        self.tiers.check(self.worker.in_flight[-1])

    def _check_starts(self, started, seated, preempted):
        super()._check_starts(started, seated, preempted)
        for sequence in started:
            num_public = sequence.blocks.num_public_blocks * self.kv.tokens_per_block
            if sequence.num_computed % self.kv.tokens_per_block:
                how = "copied" if self.settings.copy_on_partial_reuse else "taken over"
                self.events[f"part of a block {how}"] += 1
            self.events["public hit"] += 0 < sequence.num_computed <= num_public
            self.events["hit past a window"] += any(NO_BLOCK in t for t in sequence.blocks.tables)

    def _check(self):
        super()._check()
        for sequence in self.planner.queues.running:
            for kind, table in zip(self.kv.paged, sequence.blocks.tables, strict=False):
                if window := kind.group.spec.window_tokens:
                    first_seen = max(sequence.blocks.num_written - window + 1, 0)
                    num_sink_blocks = self.kv.blocks_for(kind.group.spec.sink_tokens)
                    behind = table[num_sink_blocks : first_seen // self.kv.tokens_per_block]
                    assert set(behind) <= {NO_BLOCK}, "a block is held behind its window"

    def _state(self):
        """Returns each block's level, priority and tokens, by its group and hash."""
        return {
            (index, block_hash): (level, pool.priorities[block], pool.index.contents[block][2])
            for index, group in enumerate(self.kv.groups)
            for level, pool in ((1, group.host), (0, group.device))
            for block, block_hash in enumerate(pool.index.hashes)
            if block_hash
        }

    def _check_pins(self):
        for request in [r for r in self._pinners if r.state.has_ended]:
            self._pinners.remove(request)
            sequence = request.sequence
            if pin_id := sequence.kv_result.pin_id:
                self.pins[pin_id] = (sequence.blocks.salt, self.now + sequence.pin_seconds)
            self.events["pin" if pin_id else "pin refused"] += 1
        assert len(self.kv.pins) == len(self.pins), "a pin ended early or late"
        for group, pool in enumerate(self.kv.all_pools):
            held = set(self.kv.pins.held(group))
            share = min(self.settings.kv_pin_share * 4 / 3, 0.9)
            assert len(held) <= share * pool.num_blocks, "over the quota"
            assert all(pool.index.hashes[block] for block in held), "a pinned block is lost"

    def _check_readers(self):
        state = self._state()
        for reader in self.readers:
            if reader.task.done():
                reader.task.result()
            if reader.has_gap:
                self.events["gap"] += 1
                continue
            seen = {
                key: (block.cache_level, block.priority, pack_ints(block.token_ids[:]))
                for key, block in reader.index.workers[WORKER].blocks.items()
            }
            assert seen == state, "a reader's state is not the manager's"
            for sequence in self.planner.queues.waiting[:1]:
                found = self.kv.match(sequence.blocks, sequence.token_ids).num_tokens
                count = (len(sequence.token_ids) - 1) // self.kv.tokens_per_block
                predicted = reader.index.cached_tokens(WORKER, sequence.blocks.hashes[:count])
                assert predicted == found, "a reader predicts other hits"
