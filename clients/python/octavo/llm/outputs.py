"""The results of a request, in TensorRT-LLM's shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Literal

from octavo.client.completion import Completion, Logits
from octavo.llm.params import SamplingParams

FinishReason = Literal["stop", "length", "timeout", "cancelled"]
_REASONS: dict[str | None, FinishReason] = {
    "length": "length",
    "timed_out": "timeout",
    "cancelled": "cancelled",
}


@dataclass(slots=True)
class Logprob:
    logprob: float
    # The likeliest token has rank 1. This is None for a token that is not among those returned.
    rank: int | None = None


@dataclass(slots=True)
class CompletionOutput:
    """One sequence or beam of a request."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    # This is the stop string or the stop token id that ended the sequence, if one did.
    stop_reason: str | int | None = None
    cumulative_logprob: float | None = None
    # For each token, these map its id and those of the likeliest tokens to their scores.
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    # Entry i scores the prompt's token i + 1, since the first token has no score.
    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    generation_logits: Logits | None = None  # [tokens, vocabulary]

    @property
    def length(self) -> int:
        return len(self.token_ids)


@dataclass(slots=True)
class RequestOutput:
    request_id: int
    # This is None if the prompt was not given as text.
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    context_logits: Logits | None = None  # [prompt tokens, vocabulary]
    cached_tokens: int = 0
    finished: bool = True


def request_output(
    request_id: int, prompt: object, result: Completion, params: SamplingParams
) -> RequestOutput:
    sequences, prompt_ids = result.sequences, list(result.prompt_token_ids)
    if params.ranks_samples:
        sequences.sort(key=lambda sequence: -sequence.cumulative_logprob)
    outputs = [_output(index, it, params) for index, it in enumerate(sequences[: params.n])]
    if (count := params.prompt_logprobs) is not None:
        scores = _scores(prompt_ids[1:], result.prompt_logprobs, result.prompt_top_logprobs, count)
        for output in outputs:
            output.prompt_logprobs = scores
    return RequestOutput(
        request_id,
        prompt if isinstance(prompt, str) else None,
        prompt_ids,
        outputs,
        result.context_logits,
        result.usage.num_cached_tokens if result.usage else 0,
    )


def _output(index: int, sequence: Completion, params: SamplingParams) -> CompletionOutput:
    token_ids, reason = sequence.token_ids, sequence.finish_reason
    stop_reason: str | int | None = None
    if reason == "stop":
        stop_reason = sequence.stop_string or token_ids[-1]
    # TensorRT-LLM leaves out the end id, and a stop token unless it is asked to include it.
    is_stop_token = isinstance(stop_reason, int) and not params.include_stop_str_in_output
    if reason == "end_id" or is_stop_token:
        token_ids = token_ids[:-1]
    text = sequence.text if params.detokenize else ""
    output = CompletionOutput(index, text, token_ids, _REASONS.get(reason, "stop"), stop_reason)
    if sequence.logprobs:
        output.cumulative_logprob = sequence.cumulative_logprob
    if (count := params.logprobs) is not None:
        output.logprobs = _scores(token_ids, sequence.logprobs, sequence.top_logprobs, count)
    if sequence.generation_logits is not None:
        output.generation_logits = sequence.generation_logits[: len(token_ids)]
    return output


def _scores(
    token_ids: list[int], logprobs: Sequence[float], tops: Sequence[dict[int, float]], count: int
) -> list[dict[int, Logprob]]:
    rows = []
    for token_id, logprob, top in zip(token_ids, logprobs, tops or repeat({}), strict=False):
        ranked = {it: Logprob(value, n) for n, (it, value) in enumerate(top.items(), 1)}
        own = ranked.get(token_id, Logprob(logprob))
        rows.append({token_id: own} | dict(list(ranked.items())[:count]))
    return rows
