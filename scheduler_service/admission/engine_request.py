"""Turns a validated request into an engine request, which the planner and the worker can run."""

import secrets
import sys
from array import array
from collections import abc, defaultdict
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

import grpc
import numpy as np
from numpy.typing import NDArray

from octavo_api.block_hash import activation_key
from octavo_api.errors import OctavoError
from octavo_api.v1 import kv_pb2, response_pb2, worker_pb2
from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1.speculation_pb2 import SpeculationConfig
from octavo_api.wire.columns import pack_ints, unpack_ints
from octavo_api.wire.limits import MAX_CANDIDATES, MAX_DRAFT_TOKENS
from octavo_api.wire.lookahead import num_lookahead_drafts
from octavo_api.wire.options import (
    OPTIONS,
    OptionValues,
    RequestFeature,
    active_options,
    first_conflict,
)
from octavo_api.wire.scoring import is_pooled
from scheduler_service.adapter import Adapter
from scheduler_service.admission.encoder_rules import encoder_digests
from scheduler_service.admission.kv_rules import retention_ranges
from scheduler_service.admission.media import Media
from scheduler_service.admission.sampling_rules import resolve_sampling
from scheduler_service.batching.sequence import DEFAULT_PRIORITY, Sequence
from scheduler_service.kv.sequence_blocks import SequenceBlocks
from scheduler_service.model.served_model import ServedModel
from scheduler_service.output.beam_search import beam_width
from scheduler_service.output.reasoning import reasoning_state
from scheduler_service.output.sequence_output import end_ids_of


class EngineRequest(NamedTuple):
    """A tokenised request. `first` is the sequence that holds the prompt."""

    first: Sequence
    attachment: worker_pb2.AttachRequest | None  # The worker must have this before `first` starts.
    num_public_tokens: int
    media: Media | None = None

    def check_fits(self, info: worker_pb2.GetInfoResponse) -> None:
        """Raises UNAVAILABLE for a worker that is smaller than those it was validated against."""
        later_lens = (len(it) + 1 for it in self.first.later_prompts)
        if max([self.first.max_len, *later_lens]) > info.max_model_len:
            message = f"the worker's context limit is {info.max_model_len}"
            raise OctavoError(grpc.StatusCode.UNAVAILABLE, message)
        for encoding in self.first.request_encodings:
            longest = max(unpack_ints(encoding.lengths).tolist(), default=encoding.num_tokens)
            most = info.model_config.encoder.max_tokens
            if longest > most or encoding.num_tokens > info.max_batch_tokens:
                message = f"the worker's encoder takes {most} tokens"
                raise OctavoError(grpc.StatusCode.UNAVAILABLE, message)

    def adapter_fits(self, capacity: worker_pb2.AdapterCapacity) -> bool:
        """Checks the adapter against a worker, which may have joined after validation."""
        adapter = self.first.adapter
        most = min(capacity.num_host_pages, capacity.num_device_pages)
        return not adapter or adapter.num_pages <= most


def make_engine_request(
    request: pb.GenerateRequest,
    token_ids: "array[int]",
    max_len: int,
    adapter: Adapter | None,
    model: ServedModel,
    has_block_reuse: bool,
    num_public_tokens: int,
    encodings: abc.Sequence[worker_pb2.Encoding] = (),
    media: Media | None = None,
) -> EngineRequest:
    extra_keys, kv_options = _extra_keys(request, token_ids, model), request.kv_cache
    if media:
        extra_keys = media.extra_keys | {
            at: media.extra_keys.get(at, b"") + own for at, own in extra_keys.items()
        }
    blocks = SequenceBlocks(request.tenant, adapter.digest if adapter else "", extra_keys)
    encoding = encodings[0] if encodings else None
    if adapter and adapter.generation.invocation_tokens:
        if encoding:
            raise OctavoError.invalid("lora", "activated LoRA needs a model without an encoder")
        if is_pooled(request):
            raise OctavoError.invalid("output", "activated LoRA gives no embeddings or scores")
        _activate(blocks, _last_occurrence(token_ids, adapter.generation.invocation_tokens))
    if encoding:
        blocks.encoder_digest, decoder_key = encoder_digests(request.encoder, encoding)
        blocks.num_encoder_tokens = encoding.num_tokens
        extra_keys[0] = extra_keys.get(0, b"") + b"c" + decoder_key
    # With prefix caching off, a random salt lets a request share blocks only among its own
    # sequences, and across preemptions.
    blocks.cache_salt = kv_options.cache_salt if has_block_reuse else secrets.token_hex()
    blocks.retention_ranges = retention_ranges(kv_options, len(token_ids))
    blocks.has_retention_hint = kv_options.retention_hint and has_block_reuse
    # End the public prefix at the first position with extra hash keys (images, prompt embeddings).
    # Those blocks are never shared across tenants.
    num_public_tokens = min([num_public_tokens * has_block_reuse, *extra_keys])
    sampling = resolve_sampling(request.sampling, model.vocab_size)
    if request.resume.HasField("origin"):
        sampling = replace(sampling, seed=request.resume.origin.seed)
    if request.request_type == pb.REQUEST_TYPE_CONTEXT_ONLY:
        max_len = len(token_ids) + 1
    if num_drafts := len(request.speculation.drafts.token_ids):
        max_len = min(max_len, len(token_ids) + num_drafts + 1)
    first = Sequence(token_ids, len(token_ids), max_len, sampling, blocks, adapter=adapter)
    first.encoding, first.request_encodings = encoding, encodings
    first.num_valid_ids = model.vocab_size if adapter else 0
    first.whole_spans = media.whole_spans if media else ()
    first.priority = request.priority if request.HasField("priority") else DEFAULT_PRIORITY
    if kv_options.pin_ms or kv_options.return_block_ids:
        first.kv_result, first.pin_seconds = kv_pb2.KvCacheResult(), kv_options.pin_ms / 1000
        first.returns_block_ids = kv_options.return_block_ids
    if request.logits_callback or beam_width(request.sampling):
        first.has_host_chosen_tokens, first.max_steps_in_flight = True, 1

    active = active_options(request)
    attachment = _attachment(active, request, media)
    if attachment and request.HasField("guide") and request.HasField("reasoning"):
        _let_reasoning_come_first(attachment.guide, request, token_ids, model)
    options, pooling = _options(active, request, model), model.config.pooling
    if options.returns_embedding and pooling.reads_every_token:
        # A prompt that is scored is computed whole, and every token's hidden state is kept.
        options.scores_prompt = True
    if options.returns_scores and pooling.has_label_tokens and not (adapter and adapter.num_labels):
        options.returns_scores, options.returns_label_score = False, True
    if attachment or options.ByteSize():
        options.num_prompt_tokens = len(token_ids)
        options.image_pieces = media.image_pieces if media else b""
        if request.sampling.min_tokens or request.HasField("guide"):
            options.end_ids.extend(sorted(_enders(request, model)))
        first.options = options
        first.num_scored = 0 if options.scores_prompt else None
    if not (first_conflict(active, RequestFeature.SPECULATION) or options.draft_token_ids):
        first.max_drafts = _max_drafts(request.speculation)
        first.min_drafts = request.speculation.min_draft_tokens
        if request.speculation.HasField("lookahead"):
            first.lookahead = request.speculation.lookahead
    return EngineRequest(first, attachment, num_public_tokens, media)


def _last_occurrence(token_ids: "array[int]", wanted: tuple[int, ...]) -> int | None:
    """Searches the ids as a text, which is fast and never matches across the bounds of an id."""
    prompt, pattern = (_as_text(np.asarray(ids, np.uint32)) for ids in (token_ids, wanted))
    # Searching forwards takes linear time for any input, which searching backwards does not.
    found = prompt[::-1].find(pattern[::-1])
    return None if found < 0 else len(prompt) - found - len(pattern)


def _as_text(ids: NDArray[np.uint32]) -> str:
    return ids.clip(max=sys.maxunicode).tobytes().decode("utf-32-le", "surrogatepass")


def _activate(blocks: SequenceBlocks, start: int | None) -> None:
    """Leaves the tokens before `start` to the base model. As in peft, with no start that is all."""
    if start is None:
        blocks.adapter_digest = ""
    elif start:
        key = activation_key(blocks.adapter_digest)
        blocks.adapter_start = start
        blocks.extra_keys[start] = blocks.extra_keys.get(start, b"") + key


def _let_reasoning_come_first(
    guide: pb.Guide, request: pb.GenerateRequest, token_ids: "array[int]", model: ServedModel
) -> None:
    assert model.tokenizer
    state = reasoning_state(request, token_ids, model.tokenizer)
    if state != response_pb2.REASONING_STATE_CLOSED and not guide.HasField("preamble"):
        guide.preamble.closing = request.reasoning.closing
        if state == response_pb2.REASONING_STATE_MAY_OPEN:
            guide.preamble.opening = request.reasoning.opening


def _max_drafts(config: SpeculationConfig) -> int:
    most = config.max_draft_tokens if config.HasField("max_draft_tokens") else MAX_DRAFT_TOKENS
    return (
        min(most, num_lookahead_drafts(config.lookahead)) if config.HasField("lookahead") else most
    )


def _enders(request: pb.GenerateRequest, model: ServedModel) -> frozenset[int]:
    return end_ids_of(request, model).union(request.stop_token_ids)


def _options(
    active: OptionValues, request: pb.GenerateRequest, model: ServedModel
) -> worker_pb2.SequenceOptions:
    options = worker_pb2.SequenceOptions(
        **{
            option.sent_as: option.convert(value)
            for option, value in active.items()
            if option.sent_as and (not option.only_with or OPTIONS[option.only_with] in active)
        }
    )
    options.scores_prompt = request.output.prompt_logprobs or request.output.context_logits
    if width := beam_width(request.sampling):
        # As in transformers, there are enough candidates to go on even if every ending is among
        # them.
        per_beam = max(2, 1 + len(_enders(request, model)) + len(request.stop_words))
        options.num_candidates = min(per_beam * width, MAX_CANDIDATES)
    return options


def _attachment(
    active: OptionValues, request: pb.GenerateRequest, media: Media | None
) -> worker_pb2.AttachRequest | None:
    attachment = worker_pb2.AttachRequest(
        **{it.attached_as: it.convert(value) for it, value in active.items() if it.attached_as}
    )
    if media:
        attachment.MergeFrom(media.attachment)
    if not attachment.ByteSize():
        return None
    attachment.tenant, attachment.cache_salt = request.tenant, request.kv_cache.cache_salt
    return attachment


def _extra_keys(
    request: pb.GenerateRequest, token_ids: "array[int]", model: ServedModel
) -> dict[int, bytes]:
    """Returns the extra hash keys by position: all that KV depends on besides the token ids."""
    extra_keys: dict[int, bytes] = defaultdict(bytes)
    tuning = request.prompt_tuning
    if table := memoryview(tuning.embedding_table):
        size = 4 * model.config.hidden_size
        rows = np.frombuffer(token_ids, np.int32) - model.config.vocab_size_padded
        digests = {
            row: blake2b(table[row * size : (row + 1) * size], digest_size=16).digest()
            for row in np.unique(rows[rows >= 0]).tolist()
        }
        for place in np.flatnonzero(rows >= 0).tolist():
            extra_keys[place] += b"e" + digests[int(rows[place])]
    for place, extra_id in enumerate(tuning.extra_ids):
        if extra_id:
            extra_keys[place] += b"x" + extra_id.to_bytes(8, "little")
    # Only a jump in the positions needs a key, since those after it follow from it.
    if request.position_ids:
        positions = np.array(request.position_ids, np.int32)
        for place in np.flatnonzero(np.diff(positions, prepend=-1) != 1).tolist():
            extra_keys[place] += b"p" + pack_ints([positions[place]])
    return dict(extra_keys)
