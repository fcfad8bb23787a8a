"""Hands the engine core's steps to a model runner in this process, without gRPC.

A start takes a fraction of a second, where a server's takes several.
"""

import asyncio
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from gpu_worker.startup.replica import start_replica
from octavo import Completion
from octavo.client.request import build_request
from octavo_api.settings.core import SchedulerSettings, WorkerSettings, select
from octavo_api.v1.request_pb2 import Prompt
from octavo_api.v1.response_pb2 import GenerateResponse
from scheduler_service.admission.encoder_rules import make_encodings
from scheduler_service.admission.engine_request import make_engine_request
from scheduler_service.admission.prompts import read_prompts
from scheduler_service.engine.core import EngineCore
from scheduler_service.model.model_info import ModelInfo
from scheduler_service.model.served_model import ServedModel
from scheduler_service.model.tokenizer import Tokenizer
from scheduler_service.output.logits import Backlog
from scheduler_service.output.request_state import RequestState


class Engine:
    def __init__(self, folder, has_tokenizer=False, **settings):
        """Takes the settings of a worker and of a scheduler."""
        settings = {"dtype": "float32", "adapters": False, "kv_blocks": 256} | settings
        # Tests count these steps, and what is drafted by default depends on how long they take.
        settings.setdefault("speculation", "off")
        # A replica sets its thread's CUDA stream.
        self._thread = ThreadPoolExecutor(1)
        self._replica = self._call(start_replica, str(folder), select(WorkerSettings, settings))
        self.core = EngineCore(self._replica.info, select(SchedulerSettings, settings), 1, time)
        self.runner, self.planner = self._replica.runner, self.core.planner
        paths = self._replica.tokenizer_paths if has_tokenizer else []
        tokenizer = Tokenizer({path.name: path.read_bytes() for path in paths}) if paths else None
        self._model = ServedModel.of(self._replica.info, tokenizer, ())
        model_info = ModelInfo(select(SchedulerSettings, settings))
        model_info.measure([self._replica.info])
        self._limits = model_info.limits

    def generate(self, prompt, **options):
        return self.generate_all([(prompt, options)])[0]

    def generate_all(self, requests, after_launch=lambda step: None, raises=True):
        """Takes (prompt, options) pairs. `after_launch` is given each StepPlan."""
        answers = self._call(self._run, requests, after_launch)
        for answer in answers:
            if raises and isinstance(answer, Exception):
                raise answer
        return answers

    def _call(self, function, *arguments):
        return self._thread.submit(torch.inference_mode()(function), *arguments).result()

    def _run(self, requests, after_launch):
        states, launched = [self._add(*request) for request in requests], deque()
        while True:
            while step := self.core.next_step():
                launched.append(self.runner.launch(step.message))
                after_launch(step.plan)
            if not launched:
                break
            self.core.finish_step(launched.popleft().result())
        assert not self.core.requests
        assert all(pool.num_free == pool.num_blocks for pool in self.core.kv.all_pools)
        return [state.error or _completion(state) for state in states]

    def _add(self, prompt, options):
        is_built = isinstance(prompt, Prompt)
        options = {"metrics": True, "logprobs": True} | options
        request = build_request(None if is_built else prompt, options, "")
        if is_built:
            request.prompt.CopyFrom(prompt)
        model, core, limits = self._model, self.core, self._limits
        token_ids, encoder_ids, media, later_prompts = read_prompts(request, model, limits)
        encodings = make_encodings(request, encoder_ids, model, limits) if model.encoder else []
        max_len = len(token_ids) + (request.max_tokens or 1)
        first, attachment, *_ = make_engine_request(
            request, token_ids, max_len, None, model, True, 0, encodings, media
        )
        first.later_prompts = later_prompts
        state = RequestState(request, model, lambda: None, Backlog(1 << 30))
        state.on_end = partial(core.remove_request, state.stats)
        number = core.add_request(state.run_locally(first), has_attachment=bool(attachment))
        if attachment:
            attachment.attachment_id, attachment.max_compile_seconds = number, 60
            self.runner.attach(number, asyncio.run(self._replica.attachments.read(attachment)))
        core.start_request(state.stats)
        return state


def _completion(state):
    pieces = []
    while state.has_response:
        state.take_response(response := GenerateResponse())
        pieces += Completion.split(response)
    return Completion.join(pieces)
