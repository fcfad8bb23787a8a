"""The real planner, blocks and step codec around a fake worker, checked after every move."""

from array import array
from collections import Counter, deque
from dataclasses import dataclass

from octavo import Completion
from octavo_api.block_hash import root_hash
from octavo_api.limits import MAX_PIPELINE_DEPTH
from octavo_api.v1 import response_pb2 as pb
from octavo_api.v1.request_pb2 import GenerateRequest
from scheduler_service.batching.planner import Planner, PlannerLimits
from scheduler_service.batching.policies import POLICIES
from scheduler_service.batching.sequence import Sampling, Sequence
from scheduler_service.fleet.step_codec import decode_result, encode_step
from scheduler_service.kv.manager import KvManager, SequenceBlocks
from scheduler_service.requests.generation import Generation
from scheduler_service.requests.logits import Backlog
from scheduler_service.requests.served_model import ServedModel
from tests.scheduler_service.batching.fake_worker import (
    VOCAB_SIZE,
    FakeWorker,
    Script,
    undisturbed_run,
)

_MODEL = ServedModel("fake", (), "Fake", b"weights", "float32", VOCAB_SIZE, frozenset(), None)
# Far more than any test's requests need, so reaching it means a livelock.
_MAX_STEPS = 20_000


@dataclass(eq=False)
class Request:
    sequence: Sequence
    generation: Generation
    script: Script
    expected: list  # of (token, log-probability)
    pieces: list

    @property
    def result(self):
        return Completion.join(self.pieces or [Completion()])

    @property
    def output(self):
        result = self.result
        return list(zip(result.token_ids, result.logprobs, strict=True))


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
        step_target_seconds=0.0,
    ):
        self.limits = PlannerLimits(max_batch_size, max_batch_tokens, depth, step_target_seconds, 1)
        self.policy = policy
        root = root_hash(_MODEL.digest, _MODEL.dtype, tokens_per_block)
        self.kv = KvManager(root, tokens_per_block, list(group_sizes))
        self.planner = Planner(self.kv, self.limits, POLICIES[policy])
        self.worker = FakeWorker(self.limits, tokens_per_block, group_sizes, seed)
        self.max_model_len = min(group_sizes) * tokens_per_block
        self.requests = []
        self.live = {}  # by sequence, oldest first
        self.steps = []
        self.events = Counter()
        self._unanswered = deque()  # each step's {sequence: (epoch, grant)}

    def add(self, prompt, max_tokens, *, stop_id=None, max_in_flight=MAX_PIPELINE_DEPTH, **script):
        script = Script(**script)
        sequence = Sequence(
            array("i", prompt),
            len(prompt),
            len(prompt) + max_tokens,
            Sampling(seed=len(self.worker.scripts)),
            SequenceBlocks(salt=script.salt),
            script.max_step_tokens,
            max_in_flight,
        )
        self.worker.scripts.append(script)
        expected = undisturbed_run(script, prompt, max_tokens)
        stop_ids = [] if stop_id is None else [stop_id]
        stops = [i for i, (token_id, _) in enumerate(expected) if token_id == stop_id]
        if stops:
            del expected[stops[0] + 1 :]

        message = GenerateRequest(stop_token_ids=stop_ids, output={"logprobs": True})
        generation = Generation(message, _MODEL, lambda: self._take_news(request), Backlog(0), 1)
        request = Request(sequence, generation, script, expected, [])
        generation.on_end = lambda: self.live.pop(sequence)
        generation.start(sequence, self.planner)
        self.live[sequence] = request
        self.requests.append(request)
        return request

    def cancel(self, request):
        is_running = request.sequence in self.planner.running
        self.events["cancel while running" if is_running else "cancel while waiting"] += 1
        request.generation.finish(pb.FINISH_REASON_CANCELLED)
        self._check_blocks()

    def plan(self):
        """Sends the next step to the worker, if there is one."""
        epochs = {sequence: sequence.epoch for sequence in self.planner.running}
        num_cached = self.kv.pools[0].num_cached
        oldest = next(iter(self.live), None)
        is_oldest_due = oldest in epochs and self._is_due(oldest)
        num_held = oldest.blocks.num_blocks if oldest else 0

        step = self.planner.plan()

        preempted = [sequence for sequence, epoch in epochs.items() if sequence.epoch != epoch]
        assert oldest not in preempted, "the oldest was preempted"
        assert not preempted or self.policy == "max-utilization", f"{self.policy} preempted"
        assert step or self._unanswered or not self.live, "nothing runs and nothing will"
        if is_oldest_due and not (step and oldest in step.grants):
            self._check_waits_for_blocks(oldest, num_held, step)
        if step:
            if oldest not in epochs and step.new_sequences:
                assert step.new_sequences[0] is oldest, "the oldest was passed over"
            self._send(step)
        self.events["preemption"] += len(preempted)
        self.events["eviction"] += num_cached - self.kv.pools[0].num_cached
        self._check_blocks()
        return step

    def deliver(self):
        """Hands the planner the result of the oldest step in flight."""
        rows = self._unanswered.popleft()
        stale = {sequence for sequence, (epoch, _) in rows.items() if sequence.epoch != epoch}
        self.events["stale result"] += len(stale)
        self.events["stale result after a resume"] += len(stale.intersection(self.planner.running))
        step, news = self.planner.reconcile(decode_result(self.worker.answer()))
        for progress in news:
            sequence, token_ids, _, has_failed, _ = progress
            assert sequence not in stale, "a stale result was passed on"
            request = self.live[sequence]
            if has_failed:
                assert request.script.fails_at is not None, "a healthy request failed"
                self.events["failed row"] += 1
            num_wanted = len(request.expected) - request.generation.num_generated
            self.events["run of tokens"] += len(token_ids) > 1
            self.events["stop inside a run"] += len(token_ids) > num_wanted
            request.generation.accept(progress, step.number, 0)
            assert len(sequence.token_ids) <= sequence.max_len, "a row ran past its length limit"
        self._check_blocks()

    def advance(self):
        """Fills the pipeline and takes one result, as a scheduler that keeps up does."""
        while self.plan():
            pass
        if self._unanswered:
            self.deliver()

    def run_until(self, condition):
        for _ in range(_MAX_STEPS):
            if condition():
                return
            self.advance()
        raise AssertionError("the requests make no progress")

    def finish(self):
        """Runs every request to its end. Nothing may then be held."""
        self.run_until(lambda: not self.live and not self._unanswered)
        assert not self.planner.running and not self.planner.waiting, "a sequence leaked"
        assert all(pool.num_free == pool.num_blocks for pool in self.kv.pools), "a block leaked"
        assert self.planner.num_preemptions == self.events["preemption"], "miscounted preemptions"

    def _grants_in_flight(self, sequence):
        rows = [rows[sequence] for rows in self._unanswered if sequence in rows]
        return [grant for epoch, grant in rows if epoch == sequence.epoch]

    def _is_due(self, sequence):
        """Whether the pipeline, its own limit and its length all allow it another step."""
        grants = self._grants_in_flight(sequence)
        return (
            len(self._unanswered) < self.limits.pipeline_depth
            and len(grants) < sequence.max_steps_in_flight
            and sequence.num_computed + sum(grants) < sequence.max_len - 1
        )

    def _check_waits_for_blocks(self, oldest, num_held, step):
        """The oldest may miss a step only for blocks that steps in flight are about to free."""
        self.events["oldest waits for blocks"] += 1
        reach = oldest.num_granted + oldest.max_step_tokens
        assert self.kv.blocks_for(reach) > num_held + self.kv.num_free, "the oldest was skipped"
        assert self._unanswered, "the oldest waits for nothing"
        assert not (step and step.block_appends[0].block_ids), "the oldest's blocks were taken"

    def _send(self, step):
        self.worker.submit(encode_step(step, fencing_token=1))
        self.steps.append(step)
        self._unanswered.append({s: (s.epoch, grant) for s, grant in step.grants.items()})
        for sequence in step.grants:
            assert sequence in self.live, "an ended request got a step"
            num_steps = len(self._grants_in_flight(sequence))
            assert num_steps <= sequence.max_steps_in_flight, "a row has too many steps in flight"
        for sequence in step.new_sequences:
            self.events["prefix hit"] += sequence.num_computed > 0
            self.events["resume"] += len(sequence.token_ids) > sequence.num_prompt_tokens

    def _take_news(self, request):
        response = pb.GenerateResponse()
        request.generation.take_response(response)
        request.pieces += Completion.split(response) if response.ByteSize() else []
        output = request.output
        assert output == request.expected[: len(output)], "the output is not the undisturbed one"
        if request.result.finish_reason in ("length", "stop"):
            assert output == request.expected, "the output ended early"

    def _check_blocks(self):
        running, waiting = self.planner.running, self.planner.waiting
        assert Counter([*running, *waiting]) == Counter(list(self.live)), "a sequence is lost"
        assert len({sequence.slot for sequence in running}) == len(running), "a slot is shared"
        for group, pool in enumerate(self.kv.pools):
            pool.check(block for sequence in running for block in sequence.blocks.tables[group])
            assert self._unanswered or not pool.num_draining, "a block drains for no step"
            self.events["draining block"] += pool.num_draining
