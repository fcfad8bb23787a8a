"""The real planner and the real runner in one process, for tests that look inside a step.

A start takes a fraction of a second, where a server's takes several.
"""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import torch

from gpu_worker.startup.replica import start_replica
from octavo import Completion
from octavo.client.request import build_request
from octavo_api.settings.core import SchedulerSettings, WorkerSettings, select
from octavo_api.v1.response_pb2 import GenerateResponse
from scheduler_service.admission.encoder_rules import make_encoding
from scheduler_service.admission.engine_request import make_engine_request
from scheduler_service.admission.prompts import read_prompts
from scheduler_service.batching.planner import Planner
from scheduler_service.batching.policies import POLICIES
from scheduler_service.engine.device_defaults import kv_manager, planner_limits
from scheduler_service.engine.step_codec import decode_result, encode_step
from scheduler_service.model.served_model import ServedModel
from scheduler_service.model.tokenizer import Tokenizer
from scheduler_service.output.logits import Backlog
from scheduler_service.output.request_state import RequestState


class Engine:
    def __init__(self, folder, has_tokenizer=False, **settings):
        """Takes the settings of a worker and of a scheduler."""
        settings = {"dtype": "float32", "adapters": False, "kv_blocks": 256} | settings
        # A replica sets its thread's stream.
        self._thread = ThreadPoolExecutor(1)
        self._replica = self._call(start_replica, str(folder), select(WorkerSettings, settings))
        self.runner, info = self._replica.runner, self._replica.info
        own = select(SchedulerSettings, settings)
        kv = kv_manager(info, own)
        self.planner = Planner(kv, planner_limits(info, own), POLICIES[own.capacity_policy])
        paths = self._replica.tokenizer_paths if has_tokenizer else []
        tokenizer = Tokenizer({path.name: path.read_bytes() for path in paths}) if paths else None
        self._model = ServedModel.of(info, tokenizer, ())
        self._attachment_ids = count(1)

    def generate(self, prompt, **options):
        return self.generate_all([(prompt, options)])[0]

    def generate_all(self, requests, after_launch=lambda step: None, raises=True):
        """Takes (prompt, options) pairs. A step's result is read only after the next's launch."""
        answers = self._call(self._run, requests, after_launch)
        for answer in answers:
            if raises and isinstance(answer, Exception):
                raise answer
        return answers

    def _call(self, function, *arguments):
        return self._thread.submit(torch.inference_mode()(function), *arguments).result()

    def _run(self, requests, after_launch):
        states = {it.stats: it for it in (self._start(*request) for request in requests)}
        launched = deque()
        while True:
            while step := self.planner.plan():
                launched.append(self.runner.launch(encode_step(step, 1)))
                after_launch(step)
            if not launched:
                break
            step, outputs = self.planner.reconcile(decode_result(launched.popleft().result()))
            for progress in outputs:
                states[progress.sequence.stats].accept(progress, step.number, 0)
        assert all(pool.num_free == pool.num_blocks for pool in self.planner.kv.all_pools)
        return [_completion(state) for state in states.values()]

    def _start(self, prompt, options):
        request = build_request(prompt, {"metrics": True, "logprobs": True} | options, "")
        model = self._model
        token_ids, encoder_ids, media = read_prompts(request, model)
        encoding = model.encoder and make_encoding(
            request, encoder_ids, model, model.encoder.max_tokens
        )
        max_len = len(token_ids) + (request.max_tokens or 1)
        first, attachment, *_ = make_engine_request(
            request, token_ids, max_len, None, model, True, 0, encoding, media
        )
        if attachment:
            first.options.attachment_id, attachment.max_compile_seconds = (
                next(self._attachment_ids),
                60,
            )
            attachment.attachment_id = first.options.attachment_id
            read = asyncio.run(self._replica.attachments.read(attachment))
            self.runner.attach(first.options.attachment_id, read)
        state = RequestState(request, self._model, lambda: None, Backlog(1 << 30), 60)
        state.start(first, self.planner.queues)
        return state


def _completion(state):
    assert state.has_ended
    if state.error:
        return state.error
    pieces = []
    while state.has_response:
        state.take_response(response := GenerateResponse())
        pieces += Completion.split(response)
    return Completion.join(pieces)
