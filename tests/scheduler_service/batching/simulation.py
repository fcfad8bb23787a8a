"""The real planner, blocks and step codec around a fake worker, checked after every move."""

from collections import Counter, deque
from dataclasses import fields
from operator import attrgetter
from types import SimpleNamespace

import numpy as np

from gpu_worker.batch.groups import GroupPlan, longest_context
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.persistent_batch import PersistentBatch
from gpu_worker.models.base import CacheSpec
from octavo_api.block_hash import root_hash
from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1.kv_pb2 import CacheGroup
from octavo_api.wire.columns import ROW_FAILED, ROW_STUCK
from scheduler_service.batching.drafts import DraftLimits
from scheduler_service.batching.fairness import Share
from scheduler_service.batching.planner import Planner, PlannerLimits
from scheduler_service.batching.policies import POLICIES
from scheduler_service.batching.sequence import NO_SLOT
from scheduler_service.engine.step_codec import decode_result, encode_step
from scheduler_service.kv.kinds.full import EmptyCache
from scheduler_service.kv.manager import KvManager
from scheduler_service.kv.sequence_blocks import NO_BLOCK
from scheduler_service.peft.cache.cache import AdapterCache
from tests.scheduler_service.batching.fake_client import MODEL, Request, Wish
from tests.scheduler_service.batching.fake_model import VOCAB_SIZE, Script
from tests.scheduler_service.batching.fake_worker import FakeWorker
from tests.scheduler_service.peft.cache_simulation import FakePages

# Far more than any test's requests need, so reaching it means a livelock.
_MAX_STEPS = 20_000
# Where every group has a window, and no pool sets a bound.
_LONGEST_CONTEXT = 48

_order = attrgetter("scheduling_order")


def _make_kv(group_sizes, tokens_per_block):
    return KvManager(
        root_hash(MODEL.digest, MODEL.dtype, tokens_per_block),
        tokens_per_block,
        [CacheGroup(num_blocks=size) for size in group_sizes],
        KvCacheSettings(partial_reuse=False),
    )


def _own(sequences, sequence):
    return [other for other in sequences if other.share.tenant == sequence.share.tenant]


class _CurrentQueues:
    """What requests hold, so that they follow a failover."""

    def __init__(self, simulation):
        self._simulation = simulation

    def __getattr__(self, name):
        return getattr(self._simulation.planner.queues, name)


class Simulation:
    def __init__(
        self,
        *,
        group_sizes=(64,),
        tokens_per_block=16,
        max_batch_size=8,
        max_batch_tokens=64,
        depth=2,
        policy="max-utilization",
        seed=0,
        cache=None,
        has_drafts=False,
        kv=None,
        shares=None,
        **limits,
    ):
        """The real worker's persistent batch checks each step too."""
        drafts = DraftLimits(9 * has_drafts, min(max_batch_tokens, 128), is_adaptive=seed % 3 == 0)
        self.limits = PlannerLimits(
            max_batch_size, max_batch_tokens, depth, min_shared_tokens=1, drafts=drafts, **limits
        )
        self.policy, self.has_drafts = policy, has_drafts
        self.shares = shares or [Share()]  # for random traffic to draw from
        self.requests = []
        self.live = {}  # by stats, oldest first
        self.steps = []
        self.events = Counter()
        self._adopted = set()  # their stats
        self._set_up_worker(kv or _make_kv(group_sizes, tokens_per_block), cache, seed)

    def _set_up_worker(self, kv, cache, seed):
        self.kv, self.cache = kv, cache
        specs, size = [group.spec for group in kv.groups], kv.tokens_per_block
        groups = tuple(
            GroupPlan((), CacheSpec(it.window_tokens, 1, 1), it.sink_tokens, size, 1, it.num_blocks)
            for it in specs[: len(kv.paged)]
        )
        self.planner = Planner(kv, self.limits, POLICIES[self.policy], cache)
        self.worker = FakeWorker(self.limits, size, specs, seed)
        self.pages = FakePages()
        self.max_model_len = longest_context(groups) or _LONGEST_CONTEXT
        self._persistent_batch = self._make_persistent_batch(groups)
        self._settlers = deque()
        self._unanswered = deque()  # each step's {sequence: (epoch, count)}
        self._adapter_slots = {}  # by slot, as the wire told the worker

    @property
    def num_free(self):
        return min(pool.num_free for pool in self.kv.pools)

    @property
    def is_quiet(self):
        """Whether the worker has nothing left to report."""
        return not (self._unanswered or self.pages.loads)

    def add(self, prompt, max_tokens, **wishes):
        """Takes the fields of a Wish and of its Script."""
        script = Script(**{f.name: wishes.pop(f.name) for f in fields(Script) if f.name in wishes})
        request = Request(prompt, max_tokens, Wish(script, **wishes), len(self.worker.scripts))
        self.worker.scripts += request.scripts
        state = request.state
        state.on_end = lambda: self.live.pop(state.stats)
        self.live[state.stats] = request
        self.requests.append(request)
        self._start(request)
        return request

    def cancel(self, request):
        for sequence in request.state.local.sequences:
            self.events[f"cancel while {self._place(sequence)}"] += 1
        request.cancel()
        self._check()

    def answer(self, request, place=0):
        sequences = [s for s in request.state.local.sequences if not s.edited_logits]
        request.answer(place)
        for sequence in sequences:
            self.events[f"resample while {self._place(sequence)}"] += bool(sequence.edited_logits)
        self._check()

    def fail_over(self, tokens_per_block):
        """The worker dies. One with as much room, in blocks that divide its own, takes over."""
        old, scripts, cache = self.planner, self.worker.scripts, self.cache
        ratio = old.kv.tokens_per_block // tokens_per_block
        kv = _make_kv([pool.num_blocks * ratio for pool in old.kv.pools], tokens_per_block)
        if cache:
            cache = AdapterCache(cache.host.num_pages, *[cache.device.num_pages] * 2)
        self._set_up_worker(kv, cache, seed=len(self.steps))
        self.worker.scripts, self.planner.queues.num_preemptions = scripts, old.num_preemptions
        for request in self.live.values():
            self._adopted.add(request.state.stats)
            for sequence in request.state.local.sequences:
                self.events[f"failover while {self._place(sequence)}"] += 1
                self.planner.queues.adopt(sequence)
        self._check()

    def tick(self):
        unheld = [sequence for sequence in self.planner.queues.running if not sequence.num_holds]
        before = self.planner.num_preemptions
        self.planner.queues.tick()
        assert set(unheld) <= set(self.planner.queues.running), (
            "a sequence expired that was not held"
        )
        self.events["idle expiry"] += self.planner.num_preemptions - before
        self._check()

    def end_load(self, load):
        self.pages.end_load(load, is_written=True)
        self.cache.finish_load(load)
        self.events["adapter load"] += 1

    def plan(self):
        """Sends the next step to the worker, if there is one."""
        planner = self.planner
        epochs = {sequence: sequence.epoch for sequence in planner.queues.running}
        is_contested = len({request.wish.share.tenant for request in self.live.values()}) > 1
        first = self._first_in_line()
        is_first_due = first in epochs and self._is_due(first)
        # Among tenants a prompt waits for its turn, and only a decode is sure of its token.
        is_first_due = is_first_due and (first.is_decode or not is_contested)
        num_evictions = self.kv.pools[0].num_evictions

        step = planner.plan()

        self._start_loads()
        preempted = [sequence for sequence, epoch in epochs.items() if sequence.epoch != epoch]
        assert first not in preempted or first.num_holds, (
            "the first in scheduling order was preempted"
        )
        self._check_preemptions(preempted)
        if is_first_due and not (step and first in step.scheduled_tokens):
            self._check_waits_for_blocks(first, step)
        if step:
            started = [s for s in step.new_sequences if epochs.get(s) != s.epoch]
            is_fair = epochs or self.cache or first.awaited_transfer or started[0] is first
            assert is_fair or is_contested, "the first was passed over"
            # One that waits for a transfer has a seat, but is not yet in a step.
            seated = [s for s in planner.queues.running if epochs.get(s) != s.epoch]
            self._check_starts(started, seated, preempted)
            self.events["step of several tenants"] += (
                len({s.share for s in step.scheduled_tokens}) > 1
            )
            self._send(step)
        elif self.live and self.is_quiet:
            assert any(request.is_awaited for request in self.live.values()), "a deadlock"
            # The engine does not ask again until something changes.
            assert not planner.plan(), "a step was there to be had"
            self._start_loads()
        self.events["eviction"] += self.kv.pools[0].num_evictions - num_evictions
        self._check()
        return step

    def deliver(self):
        """Hands the planner the result of the oldest step in flight."""
        rows, events = self._unanswered.popleft(), self.events
        self.pages.steps.popleft()
        stale = {sequence for sequence, (epoch, _) in rows.items() if sequence.epoch != epoch}
        events["stale result"] += len(stale)
        events["stale result after a resume"] += len(
            stale.intersection(self.planner.queues.running)
        )
        result = decode_result(self.worker.answer())
        if settle := self._settlers.popleft():
            settle(np.maximum(np.array(result.num_new_tokens, np.int32) - 1, 0))
        step, outputs = self.planner.reconcile(result)
        for progress in outputs:
            assert progress.sequence not in stale, "a stale result was passed on"
            if request := self.live.get(progress.sequence.stats):
                self._accept(request, progress, step.number)
        self._check()

    def advance(self, serves_clients=True):
        """Fills the pipeline and takes one result, as a scheduler that keeps up does."""
        while self.plan():
            pass
        while self.pages.loads:
            self.end_load(self.pages.loads[0])
        if self._unanswered:
            self.deliver()
        for request in list(self.live.values()) if serves_clients else []:
            request.read()
            while request.questions:
                self.answer(request)

    def run_until(self, condition, serves_clients=True):
        for _ in range(_MAX_STEPS):
            if condition():
                return
            self.advance(serves_clients)
        raise AssertionError("the requests make no progress")

    def finish(self):
        """Runs every request to its end. Nothing may then be held."""
        self.run_until(lambda: not self.live and self.is_quiet)
        self._check()
        assert all(pool.num_free == pool.num_blocks for pool in self.kv.all_pools), "a block leaked"
        assert not (self.cache and self.cache.status().num_held), "an adapter is still held"
        num_preemptions = self.events["preemption"] + self.events["idle expiry"]
        assert self.planner.num_preemptions == num_preemptions, "miscounted preemptions"
        for request in self.requests:
            may_fail = request.wish.script.fails_at is not None
            assert request.usage or (may_fail and request.state.error), "a request has no end"

    def _first_in_line(self):
        """The oldest of the running tenants' firsts, unless one of its tenant's outranks it."""
        running, waiting = self.planner.queues.running, self.planner.queues.waiting
        if not running:
            return next(iter(waiting), None)
        firsts = {sequence.share.tenant: sequence for sequence in reversed(running)}
        elder = min(firsts.values(), key=attrgetter("arrival"))
        return min([elder, *_own(waiting, elder)[:1]], key=_order)

    def _start(self, request):
        request.state.run_locally(request.sequence).join(_CurrentQueues(self))

    def _submit(self, message):
        self.worker.submit(message)

    def _make_persistent_batch(self, groups):
        limits = Limits(
            max_batch_size=self.limits.max_batch_size,
            max_batch_tokens=self.limits.max_batch_tokens,
            max_model_len=self.max_model_len,
            tokens_per_block=self.kv.tokens_per_block,
            groups=groups,
            min_shared_tokens=self.limits.min_shared_tokens,
            max_scored_tokens=self.limits.max_scored_tokens,
            adapters=self.cache and SimpleNamespace(num_device_slots=self.cache.device.num_pages),
        )
        return PersistentBatch(limits, VOCAB_SIZE, VOCAB_SIZE, [])

    def _shares_any(self, sequence):
        tables = zip(self.kv.all_pools, sequence.blocks.tables, strict=True)
        return any(pool.is_shared(b) for pool, table in tables for b in table if b != NO_BLOCK)

    def _is_short(self, pool, block):
        return len(pool.index.contents[block][2]) < 4 * self.kv.tokens_per_block

    def _place(self, sequence):
        if sequence.slot == NO_SLOT:
            return "parked" if sequence.num_holds else "waiting"
        return "held" if sequence.num_holds else "running"

    def _start_loads(self):
        for load in self.cache.take_loads() if self.cache else []:
            self.pages.start_load(load)

    def _send(self, step):
        message, events = encode_step(step, fencing_token=1), self.events
        rows = self._persistent_batch.record(message)
        self._settlers.append(
            message.num_drafts
            and self._persistent_batch.expect_drafts(rows.known.slots, rows.num_drafts)
        )
        self._submit(message)
        self.steps.append(step)
        self._unanswered.append({s: (s.epoch, count) for s, count in step.scheduled_tokens.items()})
        self._adapter_slots |= {new.slot: new.adapter_slot for new in message.new_sequences}
        rows = [
            (s.adapter, self._adapter_slots[s.slot]) for s in step.scheduled_tokens if s.adapter
        ]
        self.pages.steps.append(set().union(*(self.pages.read(*row) for row in rows)))
        for sequence in step.scheduled_tokens:
            assert sequence.stats in self.live, "an ended request got a step"
            assert not sequence.num_holds, "a held sequence got a step"
            num_steps = len(self._tokens_in_flight(sequence))
            assert num_steps <= sequence.max_steps_in_flight, "a row has too many steps in flight"
        sent = self.worker.in_flight[-1]
        events["copy"] += len(step.block_appends[0].copies) // 2
        events["snapshot saved"] += len(step.state_saves)
        events["snapshot restored"] += len(step.state_restores)
        events["state copied"] += len(step.state_copies)
        events["cascade span"] += len(step.cascade_spans)
        events["scored tokens at the limit"] += sent.num_scored == self.limits.max_scored_tokens
        events["logit rows at the limit"] += sent.num_logit_rows == self.limits.max_logit_rows

    def _accept(self, request, progress, step_number):
        sequence, events, state = progress.sequence, self.events, request.state
        before, num_new = state.local.sequences, len(progress.token_ids)
        events["failed row"] += progress.fault == ROW_FAILED
        events["stuck row"] += progress.fault == ROW_STUCK
        events["run of tokens"] += num_new > 1
        events["stop inside a run"] += request.wish.stop_id in progress.token_ids[:-1]
        state.local.accept(progress, step_number, 0)
        assert len(sequence.token_ids) <= sequence.max_len, "a row ran past its length limit"
        for child in set(state.local.sequences).difference(before):
            events["fork with no slot" if child.slot == NO_SLOT else "fork"] += 1
        if sequence.num_holds and not sequence.has_host_chosen_tokens:
            events["hold with a step in flight"] += sequence.num_steps_in_flight > 0

    def _tokens_in_flight(self, sequence):
        rows = [rows[sequence] for rows in self._unanswered if sequence in rows]
        return [count for epoch, count in rows if epoch == sequence.epoch]

    def _is_due(self, sequence):
        """Whether the pipeline, its own limit and its length all allow it another step."""
        counts = self._tokens_in_flight(sequence)
        return (
            not (sequence.num_holds or sequence.awaited_transfer)
            and len(self._unanswered) < self.limits.pipeline_depth
            and len(counts) < sequence.max_steps_in_flight
            and sequence.num_computed + sum(counts) < sequence.max_len - 1
        )

    def _check_waits_for_blocks(self, first, step):
        """The first may miss a step only for blocks that steps in flight are about to free."""
        self.events["first waits for blocks"] += 1
        reach = self.kv.blocks_for(first.num_scheduled + 1)
        reach += self.kv.is_shared(first.blocks, first.num_computed)
        assert reach > first.blocks.num_blocks + self.num_free, "the first was skipped"
        assert self._unanswered, "the first waits for nothing"
        assert not (step and step.block_appends[0].copies), "the first's blocks were taken"

    def _check_preemptions(self, preempted):
        if preempted and self.policy != "max-utilization":
            assert not all(map(self._has_reserved, self.live.values())), f"{self.policy} preempted"
        running = self.planner.queues.running
        for sequence in preempted:
            self.events["preemption"] += 1
            self.events["preemption under a higher priority"] += any(
                other.priority > sequence.priority
                for other in _own(self.planner.queues.waiting, sequence)[:1]
            )
            self.events["preemption among tenants"] += _own(running, sequence) != running
            self.events["preemption of a held beam"] += sequence.is_beam and sequence.num_holds > 0

    def _has_reserved(self, request):
        """Beams take turns if they never fitted together, or if they widen after a narrow round."""
        if not (widths := request.wish.beam_widths):
            return True
        num_shared = len(request.prompt) // self.kv.tokens_per_block
        num_own = self.kv.blocks_for(request.sequence.max_len - 1) - num_shared
        return (
            (num_shared + widths[0] * num_own) * self.kv.tokens_per_block <= self.max_model_len
            and widths[0] <= self.limits.max_batch_size
            and list(widths) == sorted(widths, reverse=True)
            and not request.state.stats.num_preemptions
            and request.state.stats not in self._adopted
        )

    def _check_starts(self, started, seated, preempted):
        events = self.events
        for sequence in started:
            waiting = _own(self.planner.queues.waiting, sequence)
            if waiting and waiting[0].scheduling_order < sequence.scheduling_order:
                events["overtaking"] += 1
                is_fair = self.cache or waiting[0].priority == sequence.priority
                assert is_fair, "a lower priority started first"
            # It may fit again at once if it now shares blocks of which it had its own copies.
            # So may one whose blocks only count tokens, since its cached prefix needs none.
            is_smaller = self._shares_any(sequence) or (
                self.kv.kind(EmptyCache) and sequence.num_computed
            )
            if sequence in preempted and not (sequence.is_beam or is_smaller):
                is_outranked = _own(seated, sequence)[0].priority > sequence.priority
                assert is_outranked, "it was preempted for nothing"
            events["prefix hit"] += sequence.num_computed > 0
            events["resume"] += len(sequence.token_ids) > sequence.num_prompt_tokens
            events["resume of scoring"] += bool(sequence.num_scored)
            events["resume with edited logits"] += bool(sequence.edited_logits)

    def _check(self):
        running, waiting, parked = (
            self.planner.queues.running,
            self.planner.queues.waiting,
            self.planner.queues.parked,
        )
        live = [s for request in self.live.values() for s in request.state.local.sequences]
        assert sorted([*running, *waiting, *parked], key=_order) == sorted(live, key=_order)
        assert all(s.num_holds for s in parked) and not any(s.num_holds for s in waiting)
        assert len({sequence.slot for sequence in running}) == len(running), "a slot is shared"
        self.kv.check(sequence.blocks for sequence in running)
        self.planner.queues.tenants.check(running, waiting, parked)
        for pool in self.kv.all_pools:
            assert self._unanswered or not pool.num_draining, "a block drains for no step"
            self.events["draining block"] += pool.num_draining
        for step in self.worker.in_flight:
            for group, block in step.written:
                pool = self.kv.all_pools[group]
                # A stale step may write on past the tokens that a short block is cached for.
                if pool.index.hashes[block] and self._is_short(pool, block):
                    continue
                assert not pool.is_shared(block), "a shared block is written"
                assert not pool.index.hashes[block], "a block in the cache is written"
