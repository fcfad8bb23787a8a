"""Builds the requests that transcribe one file as transformers' Whisper would, and the result."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, Literal, TypedDict, cast

import grpc

from octavo.audio.decoding import Audio, read_blocks
from octavo.audio.features import FrontEnd
from octavo.audio.segments import Clock, Segment, Window
from octavo.audio.subtitles import as_srt, as_vtt
from octavo.client.completion import Completion
from octavo.client.request import Options, build_request
from octavo_api.errors import OctavoError
from octavo_api.media.speech import TIMESTAMP_PROCESSOR
from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1.executor_pb2 import GetModelInfoResponse

# This bias puts every language token above all others, and rounds their logits by only 2e-5.
_LANGUAGE_BIAS = 256.0
# transformers replaces its own module as it loads, so a second thread would get a stale one.
_IMPORTING = threading.Lock()


class SpeechOptions(TypedDict, total=False):
    # This is a code or an English name. By default the language is detected.
    language: str | None
    task: Literal["transcribe", "translate"]
    # The model takes the speech to follow this text.
    prompt: str
    # This has the model cut each window into timed segments.
    timestamps: bool
    # The rest mean what they do in Options, and apply to each request for a window.
    max_tokens: int | None
    temperature: float | None
    seed: int | None
    beam_width: int | None
    priority: float | None
    tenant: str
    adapter: str | int | None


@dataclass(frozen=True, slots=True)
class Transcript:
    """The text of an audio file, whole and in segments. `duration` is in seconds."""

    text: str
    # This is the code of the spoken language.
    language: str
    duration: float
    segments: list[Segment]

    def srt(self) -> str:
        return as_srt(self.segments)

    def vtt(self) -> str:
        return as_vtt(self.segments)


class Transcription:
    """The requests that transcribe one file, and their results. It makes no calls itself.

    Construct it and call `read` on a thread, since both block. Then run the `detection` request,
    if there is one. Then run `requests` and `take` their outputs, until no request is left.
    """

    def __init__(self, info: GetModelInfoResponse, options: SpeechOptions, tenant: str) -> None:
        if unknown := options.keys() - SpeechOptions.__annotations__.keys():
            raise TypeError(f"unknown option {min(unknown)!r}")
        features, self._rules = _read_settings(info)
        with _IMPORTING:
            self.front_end = FrontEnd(info.model_config.encoder, features)
            from transformers.models.whisper import tokenization_whisper as tables
        self.requests: list[pb.GenerateRequest] = []
        self._info, self._names = info, tables.LANGUAGES
        self._windows: list[Window] = []
        # These are the windows that `requests` are for.
        self._unfinished: list[Window] = []
        tokens = self._rules.get("lang_to_id") if self._rules.get("is_multilingual", True) else None
        self._language_ids = {name.strip("<|>"): i for name, i in (tokens or {}).items()}
        own: dict[str, Any] = dict(options)
        self.language = self._choose_language(own.pop("language", None), tables.TO_LANGUAGE_CODE)
        self._clock = self._make_clock() if own.pop("timestamps", False) else None
        self._task_ids = self._choose_task(own.pop("task", "transcribe"))
        text = (own.pop("prompt", None) or "").strip()
        # The caller tokenises this, and passes the ids to `read`.
        self.previous_text = text and f" {text}"
        self._base = build_request(None, cast(Options, own) | self._constraints(), tenant)
        self._base.output.logprobs = True
        self._previous_ids: list[int] = []

    @property
    def language_name(self) -> str:
        return str(self._names.get(self.language, self.language))

    def read(self, audio: Audio, previous_ids: Sequence[int]) -> None:
        """Decodes the audio. `previous_ids` are what Tokenize gives for `previous_text`."""
        self._previous_ids, front_end = self._read_previous(previous_ids), self.front_end
        start = 0
        for samples in front_end.windows(read_blocks(audio, front_end.rate)):
            self.requests.append(request := pb.GenerateRequest())
            request.CopyFrom(self._base)
            request.encoder.features = front_end.features(samples).astype("<f4").tobytes()
            end = start + len(samples)
            self._windows.append(Window(request, start / front_end.rate, end / front_end.rate))
            start = end
        self._unfinished = self._windows
        if self.language:
            self._write_prompts()

    def detection(self) -> pb.GenerateRequest | None:
        """Returns a request whose one token goes to `set_language`, or None if that is known."""
        if self.language:
            return None
        request, ids = pb.GenerateRequest(), self._language_ids.values()
        request.CopyFrom(self.requests[0])
        request.ClearField("output")
        request.ClearField("logits_processor")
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

    def take(self, outputs: Sequence[Completion]) -> None:
        """Takes an output for each of `requests`, and replaces them with those still needed."""
        if any(output.finish_reason == "cancelled" for output in outputs):
            raise OctavoError(grpc.StatusCode.ABORTED, "a window of the audio was cancelled")
        windows, self._unfinished, self.requests = self._unfinished, [], []
        for window, output in zip(windows, outputs, strict=True):
            ids = [i for i in output.token_ids if i not in self._info.end_token_ids]
            if self._clock is None:
                window.take_whole(output, ids)
            elif rest := window.take_timed(output, ids, self._clock):
                self._unfinished.append(window)
                self.requests.append(rest)

    def result(self) -> Transcript:
        segments = [segment for window in self._windows for segment in window.segments]
        text = "".join(segment.text for segment in segments).strip()
        return Transcript(text, self.language, self._windows[-1].end, segments)

    def _make_clock(self) -> Clock:
        first_id, encoder = (
            self._rules["no_timestamps_token_id"] + 1,
            self._info.model_config.encoder,
        )
        if (
            TIMESTAMP_PROCESSOR not in self._info.logits_processors
            or first_id >= self._info.vocab_size
        ):
            raise _unable("it or its tokenizer has no tokens for times", "timestamps")
        tick_samples = encoder.num_frames // encoder.max_tokens * self.front_end.hop
        return Clock(first_id, tick_samples / self.front_end.rate, encoder)

    def _choose_language(self, asked: str | None, codes: Mapping[str, str]) -> str:
        """Returns the language's code, or an empty string if it must be detected."""
        if not (asked := asked or self._rules.get("language")):
            return "" if self._language_ids else "en"
        name, known = str(asked).strip("<|> ").lower(), self._language_ids or ["en"]
        if (code := codes.get(name, name)) not in known:
            raise OctavoError.invalid("language", f"must be one of: {', '.join(sorted(known))}")
        return code

    def _choose_task(self, task: str) -> list[int]:
        """Returns the tokens that end the decoder's prompt."""
        ids = self._rules.get("task_to_id", {}) if self._language_ids else {}
        if task not in ("transcribe", *ids):
            raise OctavoError.invalid("task", f"{self._info.model} cannot {task}")
        untimed = [] if self._clock else [self._rules["no_timestamps_token_id"]]
        return [ids[task], *untimed] if task in ids else untimed

    def _constraints(self) -> Options:
        if self._clock:
            # This logits processor also suppresses the tokens that the model's config lists.
            return Options(logits_processor_name=TIMESTAMP_PROCESSOR)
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
        # The special tokens are the end id and all above. The tokenizer adds some to any text.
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
