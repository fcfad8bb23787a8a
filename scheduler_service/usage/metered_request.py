"""Reads what a request has used from its state, so that no step does any work for metering."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property

import grpc
import numpy as np

from octavo_api.v1 import request_pb2
from octavo_api.v1.response_pb2 import FINISH_REASON_CANCELLED
from octavo_api.wire.prompt_batches import num_prompts
from octavo_api.wire.resume import STREAM_ID_BYTES, has_logits
from scheduler_service.output.beam_search import beam_width
from scheduler_service.output.request_state import RequestState
from scheduler_service.usage.accounting import Attempt, Ending
from scheduler_service.usage.store import Account, Report

# A stream's id is honoured only with the same values in these fields.
_PROMPT_FIELDS = ("prompt", "encoder", "multimodal", "prompt_tuning")


def stream_id_for(request: request_pb2.GenerateRequest) -> bytes:
    """Returns the id that the client gave for its stream, or a new one."""
    given = _earlier_id(request) or request.stream_id
    return given if len(given) == STREAM_ID_BYTES else secrets.token_bytes(STREAM_ID_BYTES)


def _earlier_id(request: request_pb2.GenerateRequest) -> bytes:
    return request.resume.origin.stream_id or request.context_phase_params.stream_id


class MeteredRequest:
    """One attempt at a stream, at the scheduler that the client called."""

    def __init__(self, state: RequestState, account: Account, num_input_tokens: int) -> None:
        self.account = account
        self.has_reported = False
        self._state = state
        self._num_input_tokens = num_input_tokens
        # A failover replaces the state's request with one that claims more.
        self._request = request = state.request
        self._claimed: dict[int, Sequence[int]] = {
            it.index: it.token_ids for it in request.resume.sequences if it.token_ids
        }
        if request.request_type == request_pb2.REQUEST_TYPE_GENERATION_ONLY:
            self._claimed = self._claimed or {0: [request.context_phase_params.first_token_id]}
        self._num_claimed = sum(map(len, self._claimed.values()))
        self._num_spent = 0
        earlier_id = _earlier_id(request)
        has_id = state.stream_id == (earlier_id or request.stream_id)
        self.is_continuation = has_id and (bool(earlier_id) or request.HasField("resume"))
        self.may_be_retried = has_id and not has_logits(request)

    def take_unspent_tokens(self) -> int:
        """Returns the tokens read and generated since the last call, sent or not."""
        total = self._num_input_tokens + max(self._state.num_output_tokens, self._num_claimed)
        unspent = max(total - self._num_spent, 0)
        self._num_spent += unspent
        return unspent

    def ending(self, is_stopping: bool) -> Ending:
        """Says how a request that has been closed came to its end."""
        state = self._state
        if state.error:
            is_lost = state.error.code == grpc.StatusCode.UNAVAILABLE
            return Ending.NONE if is_lost else Ending.FINISHED
        if not state.sent_usage:
            return Ending.NONE if is_stopping else Ending.INTERRUPTED
        is_prefill = self._request.request_type == request_pb2.REQUEST_TYPE_CONTEXT_ONLY
        is_cancelled = state.finish_reason == FINISH_REASON_CANCELLED
        return Ending.INTERRUPTED if is_prefill or is_cancelled else Ending.FINISHED

    def attempt(self, ending: Ending) -> Attempt | None:
        """Describes the attempt, or returns None if it has given the client nothing to count."""
        state, usage = self._state, self._state.sent_usage
        is_interrupted, num_input = ending == Ending.INTERRUPTED, self._num_input_tokens
        if usage:
            num_input = usage.num_prompt_tokens + usage.num_encoder_tokens
            num_output = usage.num_output_tokens
        elif is_interrupted and beam_width(self._request.sampling):
            num_output = state.num_output_tokens  # Beams replace one another until the end.
        else:
            num_output = state.num_sent_tokens
        has_result = usage or num_output > self._num_claimed
        if not (has_result or is_interrupted or (ending == Ending.FINISHED and self._has_scores())):
            return None
        num_cached = state.stats.num_cached_tokens
        if usage and (state.was_relayed or num_cached is not None):
            num_cached = usage.num_cached_tokens + usage.num_cached_encoder_tokens
        elif num_cached is not None:
            num_cached += state.stats.num_cached_encoder_tokens
        may_be_retried = ending == Ending.FINISHED and self.may_be_retried
        keeps_tokens = is_interrupted or may_be_retried or self.is_continuation
        return Attempt(
            ending,
            num_input,
            num_cached,
            self._num_claimed,
            max(num_output, self._num_claimed),
            self._masked_claim,
            self._mask(state.sent_token_ids()) if keeps_tokens else {},
            num_prompts(self._request),
        )

    def report(self, attempt: Attempt) -> Report:
        self.has_reported = True
        return Report(self._stream, self._attempt_id, self.account, attempt)

    def _has_scores(self) -> bool:
        """Whether the client may have got logits or log-probabilities, which come before tokens."""
        state, request = self._state, self._request
        has_run = state.was_relayed or bool(state.timeline.first_scheduled_time)
        return has_run and (has_logits(request) or request.output.prompt_logprobs)

    @cached_property
    def _attempt_id(self) -> str:
        return secrets.token_hex(8)

    @cached_property
    def _secret(self) -> bytes:
        """A hash of the stream's id, tenant, adapter and prompt. It is never stored."""
        request, hasher = self._request, hashlib.blake2b(self._state.stream_id)
        parts = [request.tenant.encode(), request.lora.name.encode(), b"%d" % request.lora.task_id]
        parts += (
            getattr(request, it).SerializeToString(deterministic=True) for it in _PROMPT_FIELDS
        )
        for part in parts:
            hasher.update(b"%d:" % len(part))
            hasher.update(part)
        return hasher.digest()

    @cached_property
    def _stream(self) -> bytes:
        return hashlib.blake2b(self._secret, digest_size=STREAM_ID_BYTES).digest()

    @cached_property
    def _masked_claim(self) -> dict[str, str]:
        return self._mask(self._claimed)

    def _mask(self, sequences: Mapping[int, Sequence[int]]) -> dict[str, str]:
        """Encrypts token ids with the secret, so that the records do not reveal an output."""
        masked = {}
        for index, token_ids in sequences.items():
            pad = hashlib.shake_256(b"%b%d" % (self._secret, index)).digest(4 * len(token_ids))
            ids = np.array(token_ids, "<i4")
            masked[str(index)] = (ids ^ np.frombuffer(pad, "<i4")).tobytes().hex()
        return masked
