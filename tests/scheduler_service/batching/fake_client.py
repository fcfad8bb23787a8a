"""A real RequestState, and a client that compares all that it is sent with the undisturbed run."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from octavo_api.v1 import executor_pb2
from octavo_api.v1 import response_pb2 as pb
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.columns import pack_floats, unpack_floats
from octavo_api.wire.limits import MAX_PIPELINE_DEPTH
from scheduler_service.adapter import Adapter
from scheduler_service.admission.engine_request import make_engine_request
from scheduler_service.batching.fairness import Share
from scheduler_service.batching.sequence import DEFAULT_PRIORITY, Sampling
from scheduler_service.model.served_model import ServedModel
from scheduler_service.output.callbacks import LogitsCallbacks
from scheduler_service.output.logits import Backlog
from scheduler_service.output.request_state import RequestState
from tests.scheduler_service.batching.fake_model import (
    VOCAB_SIZE,
    Script,
    logits_after,
    plain_beam_search,
    undisturbed_run,
)

_CONFIG = executor_pb2.ModelConfig(vocab_size_padded=VOCAB_SIZE)
MODEL = ServedModel("fake", (), "", b"weights", "float32", VOCAB_SIZE, frozenset(), None, _CONFIG)


@dataclass(frozen=True)
class Wish:
    """What a request asks for, besides its prompt and length."""

    script: Script = field(default_factory=Script)
    stop_id: int | None = None
    max_in_flight: int = MAX_PIPELINE_DEPTH
    priority: float = DEFAULT_PRIORITY
    share: Share = field(default_factory=Share)  # apart from the salt, so prefixes cross tenants
    adapter: Adapter | None = None
    num_sequences: int = 1
    beam_widths: tuple[int, ...] = ()
    outputs: tuple[str, ...] = ()  # flags of OutputConfig
    has_callback: bool = False
    is_slow_reader: bool = False
    kv_cache: dict = field(default_factory=dict)  # fields of KvCacheOptions

    def message(self):
        message = GenerateRequest(
            tenant=self.script.salt + self.script.secret,
            kv_cache=self.kv_cache,
            priority=self.priority,
            stop_token_ids=[] if self.stop_id is None else [self.stop_id],
            logits_callback=self.has_callback,
            output=dict.fromkeys(("logprobs", *self.outputs), True),
            sampling={"beam_widths": self.beam_widths},
        )
        if not self.beam_widths:
            message.sampling.num_sequences = self.num_sequences
        return message


def _timer_that_never_fires(seconds, on_timeout):
    return SimpleNamespace(cancel=lambda: None)


def _edit(logits):
    return logits[::-1]


class Request:
    def __init__(self, prompt, max_tokens, wish, first_seed):
        self.prompt, self.max_tokens, self.wish = list(prompt), max_tokens, wish
        # The fake KV then depends on the adapter, so a block shared across two shows.
        salt = wish.script.salt + (wish.adapter.digest if wish.adapter else "")
        self.scripts = [
            replace(wish.script, salt=salt, variant=wish.script.variant + index)
            for index in range(wish.num_sequences)
        ]
        message, max_len = wish.message(), len(prompt) + max_tokens
        first = make_engine_request(
            message, array("i", prompt), max_len, wish.adapter, MODEL, True, 0
        ).first
        first.sampling = Sampling(seed=first_seed)
        first.max_drafts = min(first.max_drafts, wish.script.max_drafts)
        first.max_steps_in_flight = min(first.max_steps_in_flight, wish.max_in_flight)
        first.share = wish.share
        self.sequence = first
        callbacks = LogitsCallbacks(1, _timer_that_never_fires) if wish.has_callback else None
        self.state = RequestState(message, MODEL, self._on_output, Backlog(1 << 30), callbacks)
        self.all_expected = self._expected()
        self.outputs = [[] for _ in self.all_expected]  # of (token, log-probability)
        self.finish_reason = self.usage = None
        self.is_cancelled = False
        self._prompt_logprobs = []
        self._logits = defaultdict(list)  # by index, with the prompt's under None

    @property
    def output(self):
        return self.outputs[0]

    @property
    def expected(self):
        return self.all_expected[0]

    @property
    def questions(self):
        return self.state.callbacks.unsent if self.state.callbacks else ()

    @property
    def is_awaited(self):
        """Whether the scheduler may be waiting for this client."""
        return bool(self.questions) or self.state.has_response

    def cancel(self):
        self.is_cancelled = True
        self.state.finish(pb.FINISH_REASON_CANCELLED)

    def answer(self, place=0):
        question = self.questions[place]
        del self.questions[place]
        logits = unpack_floats(question.logits).tolist()
        assert logits == self._logits_after(question.index, question.token_ids), "wrong question"
        self.state.answer(
            executor_pb2.LogitsCallbackResult(
                callback_id=question.callback_id, logits=pack_floats(_edit(logits))
            )
        )

    def read(self):
        while self.state.has_response:
            response = pb.GenerateResponse()
            self.state.take_response(response)
            self._take(response)

    def _on_output(self):
        if not self.wish.is_slow_reader or self.state.has_ended:
            self.read()

    def _expected(self):
        wish, given = self.wish, (self.prompt, self.max_tokens)
        rules = (wish.stop_id, _edit if wish.has_callback else list)
        if wish.beam_widths:
            return plain_beam_search(self.scripts[0], *given, wish.beam_widths, *rules)
        return [undisturbed_run(script, *given, *rules) for script in self.scripts]

    def _take(self, response):
        self._prompt_logprobs += response.prompt_logprobs.values
        for chunk in response.logits:
            index = chunk.index if chunk.HasField("index") else None
            self._logits[index] += unpack_floats(chunk.data).reshape(-1, VOCAB_SIZE).tolist()
        for message in response.outputs:
            index, self.finish_reason = message.index, message.finish_reason
            pairs = list(zip(message.token_ids, message.logprobs.values, strict=True))
            if self.wish.beam_widths:
                self.outputs[index] = pairs
            else:
                output = self.outputs[index] = self.outputs[index] + pairs
                assert output == self.all_expected[index][: len(output)], "a disturbed output"
        if response.HasField("usage"):
            self.usage = response.usage
            if not self.is_cancelled:
                self._check_all()

    def _check_all(self):
        assert self.outputs == self.all_expected, "the output is not the undisturbed one"
        prompt, asked = self.prompt, self.wish.outputs
        if "prompt_logprobs" in asked or "context_logits" in asked:
            rows = [self._logits_after(0, prompt[: end + 1]) for end in range(len(prompt))]
            logprobs = [row[token_id] for row, token_id in zip(rows, prompt[1:], strict=False)]
            assert self._prompt_logprobs == (logprobs if "prompt_logprobs" in asked else [])
            assert self._logits[None] == (rows if "context_logits" in asked else [])
        for index, output in enumerate(self.outputs if "generation_logits" in asked else []):
            token_ids = [*prompt, *(token_id for token_id, _ in output)]
            ends = range(len(prompt), len(token_ids))
            assert self._logits[index] == [self._logits_after(index, token_ids[:e]) for e in ends]

    def _logits_after(self, index, token_ids):
        return logits_after(self.scripts[0 if self.wish.beam_widths else index], token_ids)
