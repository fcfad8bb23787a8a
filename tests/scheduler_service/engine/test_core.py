"""The engine core, driven step by step with a simulated worker and no event loop."""

import gc
import weakref
from array import array
from functools import partial
from types import SimpleNamespace

import pytest

from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1 import response_pb2 as pb
from octavo_api.v1.request_pb2 import GenerateRequest
from scheduler_service.admission.engine_request import make_engine_request
from scheduler_service.bench.fleet.worker import SimulatedBatch, describe, next_token
from scheduler_service.engine.core import EngineCore
from scheduler_service.model.served_model import ServedModel
from scheduler_service.output.logits import Backlog
from scheduler_service.output.request_state import RequestState

INFO = describe(num_blocks=16, max_batch_size=4)
MODEL = ServedModel.of(INFO, None, ())
PROMPT = list(range(40))


class Worker:
    def __init__(self):
        self.now = 100.0
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now)
        self.core = EngineCore(INFO, SchedulerSettings(), 1, clock)
        self.batch = SimulatedBatch(INFO.max_batch_size)

    def add(self, state, first, **options):
        self.core.add_request(state.run_locally(first), **options)
        state.on_end = partial(self.core.remove_request, state.stats)

    def run(self, max_steps=100):
        for _ in range(max_steps):
            if step := self.core.next_step():
                self.now += 1
                self.core.finish_step(self.batch.run(step.message))


def make_request(max_tokens, **output):
    request = GenerateRequest(sampling={"temperature": 0}, output=output)
    prompt, max_len = array("i", PROMPT), len(PROMPT) + max_tokens
    first = make_engine_request(request, prompt, max_len, None, MODEL, True, 0).first
    return RequestState(request, MODEL, lambda: None, Backlog(0)), first


def started(worker, max_tokens, **options):
    state, first = make_request(max_tokens)
    worker.add(state, first, **options)
    worker.core.start_request(state.stats)
    return state


def output_of(state):
    state.take_response(response := pb.GenerateResponse())
    return list(response.outputs[0].token_ids)


def expected(count):
    token_ids = PROMPT[:]
    for _ in range(count):
        token_ids.append(next_token(token_ids[-1], len(token_ids), 0))
    return token_ids[len(PROMPT) :]


def test_a_request_gets_its_tokens_and_times_and_is_then_forgotten():
    worker = Worker()
    state = started(worker, 5)
    worker.run()
    assert output_of(state) == expected(5) and not worker.core.requests
    times, counters = state.timeline, worker.core.counters
    assert (times.first_scheduled_time, times.first_token_time) == (100, 101)
    assert (counters.num_steps, counters.num_step_tokens, counters.num_new_tokens) == (5, 44, 5)


@pytest.mark.parametrize("logprobs", [False, True])
def test_output_in_bulk_comes_at_the_first_token_every_32_steps_and_at_the_end(logprobs):
    worker, (state, first), pieces = Worker(), make_request(70, in_bulk=True, logprobs=logprobs), []
    state.on_output = lambda: pieces.append(output_of(state))
    worker.add(state, first)
    worker.core.start_request(state.stats)
    worker.run()
    assert list(map(len, pieces)) == [1, 32, 32, 5]
    assert [token_id for piece in pieces for token_id in piece] == expected(70)


def test_a_request_that_ends_while_its_inputs_load_is_never_scheduled():
    worker, (state, first) = Worker(), make_request(5)
    worker.add(state, first)
    assert worker.core.next_step() is None
    state.finish(pb.FINISH_REASON_CANCELLED)
    worker.core.start_request(state.stats)
    assert worker.core.next_step() is None and output_of(state) == []


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_the_end_of_the_prefill_is_reported_once(max_tokens):
    worker, reported = Worker(), []
    started(worker, max_tokens, after_prefill=reported.append)
    worker.run()
    assert [progress.token_ids for progress in reported] == [expected(1)]


def test_a_request_goes_on_at_another_core_when_its_worker_stalls():
    stalled, other = Worker(), Worker()
    state = started(stalled, 8)
    stalled.run(max_steps=3)
    assert stalled.core.next_step() and stalled.core.requests_in_flight() == {state.stats}
    stalled.now += 30
    assert stalled.core.seconds_without_progress == 30
    other.add(state, state.local.first)
    other.core.start_request(state.stats)
    other.run()
    other.now += 30
    assert output_of(state) == expected(8) and not other.core.seconds_without_progress


def test_a_closed_request_is_freed_without_the_garbage_collector():
    worker = Worker()
    state = started(worker, 8)
    worker.run(max_steps=3)
    gc.disable()
    try:
        state.close()
        state = weakref.ref(state)
        assert state() is None
    finally:
        gc.enable()
