"""The requests that transcribe one file, as transformers' Whisper would, and their result."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, Literal, TypedDict, cast

import grpc

from octavo.audio.decoding import Audio, read_blocks
from octavo.audio.features import FrontEnd
from octavo.completion import Completion
from octavo.request import Options, build_request
from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1.executor_pb2 import GetModelInfoResponse

# It puts every language above every other token, and rounds their logits by only 2e-5.
_LANGUAGE_BIAS = 256.0
# The model is asked for none, and may still write one.
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
# transformers replaces its own module as it loads, so a second thread would get a stale one.
_IMPORTING = threading.Lock()


class SpeechOptions(TypedDict, total=False):
    language: str | None  # a code or an English name; by default it is detected
    task: Literal["transcribe", "translate"]
    prompt: str  # text that the speech is taken to follow
    # As in Options, for each window.
    max_tokens: int | None
    temperature: float | None
    seed: int | None
    beam_width: int | None
    priority: float | None
    tenant: str
    adapter: str | int | None


@dataclass(frozen=True, slots=True)
class Segment:
    """One window of the audio. Times are in seconds."""

    start: float
    end: float
    text: str
    token_ids: list[int]  # without the end id
    mean_logprob: float


@dataclass(frozen=True, slots=True)
class Transcript:
    text: str
    language: str  # the code of the one that is spoken
    duration: float
    segments: list[Segment]


class Transcription:
    """Make it and `read` off any event loop. Then run `detection`, if any, and then `requests`."""

    def __init__(self, info: GetModelInfoResponse, options: SpeechOptions, tenant: str) -> None:
        if unknown := options.keys() - SpeechOptions.__annotations__.keys():
            raise TypeError(f"unknown option {min(unknown)!r}")
        features, self._rules = _read_settings(info)
        with _IMPORTING:
            self.front_end = FrontEnd(info.model_config.encoder, features)
            from transformers.models.whisper import tokenization_whisper as tables
        self.requests: list[pb.GenerateRequest] = []
        self._info, self._names = info, tables.LANGUAGES
        self._bounds = [0]  # of the windows, in samples
        tokens = self._rules.get("lang_to_id") if self._rules.get("is_multilingual", True) else None
        self._language_ids = {name.strip("<|>"): i for name, i in (tokens or {}).items()}
        own: dict[str, Any] = dict(options)
        self.language = self._choose_language(own.pop("language", None), tables.TO_LANGUAGE_CODE)
        self._task_ids = self._choose_task(own.pop("task", "transcribe"))
        text = (own.pop("prompt", None) or "").strip()
        # For the caller to have tokenised.
        self.previous_text = text and f" {text}"
        self._base = build_request(None, cast(Options, own) | self._bans(), tenant)
        self._base.output.logprobs = True
        self._previous_ids: list[int] = []

    @property
    def language_name(self) -> str:
        return str(self._names.get(self.language, self.language))

    def read(self, audio: Audio, previous_ids: Sequence[int]) -> None:
        """`previous_ids` are those of `previous_text`, as Tokenize gives them."""
        self._previous_ids, front_end = self._read_previous(previous_ids), self.front_end
        for window in front_end.windows(read_blocks(audio, front_end.rate)):
            self.requests.append(request := pb.GenerateRequest())
            request.CopyFrom(self._base)
            request.encoder.features = front_end.features(window).astype("<f4").tobytes()
            self._bounds.append(self._bounds[-1] + len(window))
        if self.language:
            self._write_prompts()

    def detection(self) -> pb.GenerateRequest | None:
        """Its one token is for `set_language`. It leaves the first window's encoding cached."""
        if self.language:
            return None
        request, ids = pb.GenerateRequest(), self._language_ids.values()
        request.CopyFrom(self.requests[0])
        request.ClearField("output")
        request.max_tokens = 1
        request.request_id += "-language" * bool(request.request_id)
        bias = pb.LogitBias(token_ids=ids, values=[_LANGUAGE_BIAS] * len(ids))
        request.sampling.CopyFrom(pb.SamplingConfig(logit_bias=bias))
        return request

    def set_language(self, token_ids: Sequence[int]) -> None:
        codes = [code for code, own in self._language_ids.items() if own in token_ids]
        if not codes:
            raise OctavoError(grpc.StatusCode.ABORTED, "no language was detected; name one")
        self.language = codes[0]
        self._write_prompts()

    def result(self, outputs: Sequence[Completion]) -> Transcript:
        """From one for each request."""
        if any(output.finish_reason == "cancelled" for output in outputs):
            raise OctavoError(grpc.StatusCode.ABORTED, "a window of the audio was cancelled")
        times = [bound / self.front_end.rate for bound in self._bounds]
        segments = [
            Segment(
                start,
                end,
                spoken(output.text),
                [i for i in output.token_ids if i not in self._info.end_token_ids],
                sum(output.logprobs) / max(len(output.logprobs), 1),
            )
            for start, end, output in zip(times[:-1], times[1:], outputs, strict=True)
        ]
        text = "".join(segment.text for segment in segments).strip()
        return Transcript(text, self.language, times[-1], segments)

    def _choose_language(self, asked: str | None, codes: Mapping[str, str]) -> str:
        """Empty if it is to be detected."""
        if not (asked := asked or self._rules.get("language")):
            return "" if self._language_ids else "en"
        name, known = str(asked).strip("<|> ").lower(), self._language_ids or ["en"]
        if (code := codes.get(name, name)) not in known:
            raise OctavoError.invalid("language", f"must be one of: {', '.join(sorted(known))}")
        return code

    def _choose_task(self, task: str) -> list[int]:
        """The prompt's last tokens."""
        ids = self._rules.get("task_to_id", {}) if self._language_ids else {}
        if task not in ("transcribe", *ids):
            raise OctavoError.invalid("task", f"{self._info.model} cannot {task}")
        return [*([ids[task]] if task in ids else []), self._rules["no_timestamps_token_id"]]

    def _bans(self) -> Options:
        banned, ending = self._rules.get("suppress_tokens") or (), self._start_ids + self._task_ids
        # Only the output's first token follows the prompt's last two.
        first = self._rules.get("begin_suppress_tokens") or ()
        return Options(
            logit_bias=dict.fromkeys(banned, float("-inf")),
            bad_words=[[*ending[-2:], token_id] for token_id in first],
        )

    @property
    def _start_ids(self) -> list[int]:
        return self._info.model_config.encoder.decoder_start_ids[:1]

    def _read_previous(self, token_ids: Sequence[int]) -> list[int]:
        if not token_ids:
            return []
        if "prev_sot_token_id" not in self._rules:
            raise _unable("its generation_config.json lacks prev_sot_token_id", "prompt")
        # The special tokens are the end id and all above. The tokenizer puts some round any text.
        end_id = min(self._info.end_token_ids)
        ids = list(dropwhile(lambda i: i >= end_id, token_ids))
        ids = ids[:-1] if ids[-1:] == [end_id] else ids
        if any(i >= end_id for i in ids):
            raise OctavoError.invalid("prompt", "must not spell one of the model's special tokens")
        return [self._rules["prev_sot_token_id"], *ids[1 - self._info.max_model_len // 2 :]]

    def _write_prompts(self) -> None:
        language = [self._language_ids[self.language]] if self._language_ids else []
        ids = self._previous_ids + self._start_ids + language + self._task_ids
        for request in self.requests:
            request.prompt.token_ids.ids[:] = ids


def spoken(text: str) -> str:
    return _TIMESTAMP.sub("", text)


def _read_settings(info: GetModelInfoResponse) -> tuple[dict[str, Any], dict[str, Any]]:
    if not (text := info.model_config.encoder.audio_settings):
        raise OctavoError.invalid("model", f"{info.model} takes no audio")
    settings = json.loads(text)
    features = settings["features"]
    rules = {key: value for key, value in settings["generation"].items() if value is not None}
    if not info.has_tokenizer:
        raise _unable("it has no tokenizer")
    if features.get("dither"):
        raise _unable("its preprocessor_config.json asks for dither, which is not supported")
    needed = ["lang_to_id", "task_to_id"] if rules.get("is_multilingual") else []
    for key in ("no_timestamps_token_id", *needed):
        if key not in rules:
            raise _unable(f"its generation_config.json lacks {key}")
    return features, rules


def _unable(cause: str, field: str = "model") -> OctavoError:
    message = f"{field}: the model cannot do this: {cause}"
    return OctavoError(grpc.StatusCode.FAILED_PRECONDITION, message, field)
