"""Serves /v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field
from pydantic_core import to_json

from octavo.audio.segments import Segment, spoken
from octavo.client.completion import Completion
from octavo.client.model_kind import ModelKind
from octavo.client.transcription import SpeechOptions, Transcription
from octavo.gateway.backend.exchange import ChoiceDelta, Exchange
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.operation import END_OF_STREAM, Operation, encode_event
from octavo.gateway.operations.schemas import Body, Int32, Json
from octavo.gateway.operations.text import priority_of
from octavo_api.runtime.fair_budget import FairBudget
from octavo_api.v1 import request_pb2 as pb

# There are few readers, because a small file can hold much audio, whose features count against the
# limits only once they are computed.
_NUM_READERS = 2
_READERS = ThreadPoolExecutor(_NUM_READERS, "audio")
_READER_QUEUE = FairBudget(_NUM_READERS, tenant_share=_NUM_READERS)
_TIMED_FORMATS = ("verbose_json", "srt", "vtt")
_PLAIN_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class SpeechForm(Body):
    kind = "speech"

    file: bytes
    model: Annotated[str, Field(max_length=256)] = ""
    language: str | None = None
    prompt: str = ""
    temperature: float = 0.0
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[str] | str = ""
    stream: bool = False

    seed: Annotated[int, Field(ge=0, lt=1 << 64)] | None = None
    priority: Int32 = 0


class Transcriptions(Operation):
    schema = SpeechForm
    model_kind, id_prefix, batch_param, takes_form = ModelKind.SPEECH, "trsc-", "file", True
    task: ClassVar[Literal["transcribe", "translate"]] = "transcribe"

    def __init__(self, form: SpeechForm, model: ServedModel) -> None:
        self._form = form
        super().__init__(form, model)
        kind = form.response_format
        if form.stream and kind in _TIMED_FORMATS:
            raise ApiError.invalid("stream", f"cannot be used with {kind}")
        if units := form.timestamp_granularities:
            if set([units] if isinstance(units, str) else units) != {"segment"}:
                raise ApiError.invalid("timestamp_granularities", "only segment is supported")
            if kind not in _TIMED_FORMATS:
                raise ApiError.invalid("timestamp_granularities", f"{kind} has no timestamps")
        if kind in _PLAIN_TYPES:
            self.content_type = f"{_PLAIN_TYPES[kind]}; charset=utf-8"
        self.is_streamed = form.stream
        self.params |= {"audio": "file", "task": "model", "timestamps": "response_format"}
        self._job: Transcription
        self._outputs: dict[int, Completion] = defaultdict(Completion)
        self._num_told_chars = 0

    async def prepare(self) -> list[pb.GenerateRequest]:
        form, model, scheduler = self._form, self.model, self.services.scheduler
        options = SpeechOptions(
            language=form.language,
            task=self.task,
            prompt=form.prompt,
            timestamps=form.response_format in _TIMED_FORMATS,
            temperature=form.temperature,
            seed=form.seed,
            priority=priority_of(form.priority),
            adapter=model.adapter(form.model),
        )
        run = partial(_READER_QUEUE.run, self.tenant, 1, _READERS)
        self._job = job = await run(partial(Transcription, model.info, options, self.tenant))
        text = job.previous_text
        prompt_ids = []
        if text:
            prompt_ids = (await scheduler.tokenize(pb.Prompt(text=text), self.tenant)).token_ids[:]
        await run(partial(job.read, form.file, prompt_ids))
        self.num_made_bytes = sum(request.ByteSize() for request in job.requests)
        return job.requests

    async def settle(self, requests: list[pb.GenerateRequest]) -> None:
        if detection := self._job.detection():
            with self._exchange([detection]) as exchange:
                await exchange.wait_until_ended()
            self._job.set_language(exchange.take()[0].tokens.ids)
        for request in requests:
            request.output.acknowledge = self.is_streamed

    async def follow_up(self, exchange: Exchange) -> None:
        self._gather(exchange.take())
        # This runs on a thread, because it may copy a megabyte for each window.
        while requests := await asyncio.to_thread(self._hand_over):
            with self._exchange(requests) as further:
                await further.wait_until_ended()
            exchange.num_output_tokens += further.num_output_tokens
            self._gather(further.take())

    def whole(self, deltas: list[ChoiceDelta], exchange: Exchange) -> bytes:
        result, kind = self._job.result(), self._form.response_format
        if kind == "text":
            return f"{result.text}\n".encode()
        if kind in ("srt", "vtt"):
            return (result.srt() if kind == "srt" else result.vtt()).encode()
        answer = {"text": result.text, "usage": {"type": "duration", "seconds": result.duration}}
        if kind == "json":
            return to_json(answer)
        details = {
            "task": self.task,
            "language": "english" if self.task == "translate" else self._job.language_name,
            "duration": result.duration,
            "segments": [self._segment(*numbered) for numbered in enumerate(result.segments)],
        }
        return to_json(details | answer)

    def events(self, deltas: list[ChoiceDelta], exchange: Exchange) -> list[bytes]:
        """Returns the new text. Windows run concurrently, so each waits for those before to end."""
        self._gather(deltas)
        text = ""
        for index in range(len(exchange.prompts)):
            text += spoken(self._outputs[index].text)
            if not self._outputs[index].finish_reason:
                break
        text = text.strip()
        added, self._num_told_chars = text[self._num_told_chars :], len(text)
        return [encode_event({"type": "transcript.text.delta", "delta": added})] if added else []

    async def last_events(self, exchange: Exchange) -> bytes:
        self._hand_over()
        done = {"type": "transcript.text.done", "text": self._job.result().text}
        return encode_event(done) + END_OF_STREAM

    def _exchange(self, requests: list[pb.GenerateRequest]) -> Exchange:
        for request in requests:
            request.batch_id = self.id
        transport = self.services.scheduler.backend().transport
        return Exchange(transport, requests, 1, True, self.rate_limits)

    def _gather(self, deltas: list[ChoiceDelta]) -> None:
        for delta in deltas:
            output = self._outputs[delta.index]
            output.text += delta.text
            output.token_ids += delta.tokens.ids
            output.logprobs += delta.tokens.logprobs
            if delta.finish_reason:
                output.finish_reason = "cancelled" if delta.finish_reason == "abort" else "stop"

    def _hand_over(self) -> list[pb.GenerateRequest]:
        """Gives the job the outputs of its requests, and returns its next ones."""
        self._job.take([self._outputs.pop(i) for i in range(len(self._job.requests))])
        return self._job.requests

    def _segment(self, index: int, segment: Segment) -> Json:
        data, front_end = segment.text.strip().encode(), self._job.front_end
        return {
            "id": index,
            "seek": round(segment.offset * front_end.rate / front_end.hop),
            "start": segment.start,
            "end": segment.end,
            "text": segment.text,
            "tokens": segment.token_ids,
            "temperature": self._form.temperature,
            "avg_logprob": segment.mean_logprob,
            "compression_ratio": len(data) / len(zlib.compress(data)),
        }


class Translations(Transcriptions):
    task = "translate"
