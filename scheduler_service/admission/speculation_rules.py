"""The checks on a request's SpeculationConfig."""

import numpy as np

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1.speculation_pb2 import ExternalDrafts
from octavo_api.wire.limits import MAX_DRAFT_TOKENS
from octavo_api.wire.lookahead import lookahead_problem
from scheduler_service.admission import bounds
from scheduler_service.admission.sampling_rules import resolve_sampling
from scheduler_service.model.served_model import RequestLimits, ServedModel
from scheduler_service.output.beam_search import beam_width

# The worker takes thresholds as float32, where 0 means none.
_LEAST_THRESHOLD = 1e-30


def check_speculation(
    request: pb.GenerateRequest, model: ServedModel, limits: RequestLimits
) -> None:
    config, info = request.speculation, limits.speculation
    bounds.within("speculation.max_draft_tokens", config.max_draft_tokens, 0, MAX_DRAFT_TOKENS)
    if config.max_draft_tokens and not info.method:
        problem = "the server makes no drafts; start it with --speculation"
        raise OctavoError.invalid("speculation.max_draft_tokens", problem)
    if config.HasField("lookahead"):
        problem = "needs a server with --speculation lookahead"
        if info.method == "lookahead":
            problem = lookahead_problem(config.lookahead, info.lookahead)
        if problem:
            raise OctavoError.invalid("speculation.lookahead", problem)
    if config.HasField("drafts"):
        _check_drafts(config.drafts, model, info.max_external_drafts)
    if config.HasField("posterior_threshold"):
        field = "speculation.posterior_threshold"
        bounds.within(field, config.posterior_threshold, _LEAST_THRESHOLD, 1)
        if not resolve_sampling(request.sampling, model.vocab_size).temperature:
            raise OctavoError.invalid(field, "needs a temperature above 0")
    _check_pairs(request)


def _check_drafts(drafts: ExternalDrafts, model: ServedModel, max_drafts: int) -> None:
    count, width = len(drafts.token_ids), model.config.vocab_size_padded
    if not max_drafts:
        problem = "this server takes none, for its model or --max-batch-tokens 1"
        raise OctavoError.invalid("speculation.drafts", problem)
    if not 0 < count <= max_drafts:
        problem = f"must have 1 to {max_drafts} ids, and has {count}"
        raise OctavoError.invalid("speculation.drafts.token_ids", problem)
    bounds.ids_below("speculation.drafts.token_ids", drafts.token_ids, model.vocab_size)
    if data := drafts.logits:
        field = "speculation.drafts.logits"
        if len(data) != 4 * count * width:
            raise OctavoError.invalid(field, f"must be {count} rows of {width} float32 values")
        # A NaN becomes its row's maximum.
        if not np.isfinite(np.frombuffer(data, "<f4").reshape(count, width).max(axis=1)).all():
            raise OctavoError.invalid(field, "each row needs a finite value, and no NaN or +inf")
    if drafts.HasField("acceptance_threshold"):
        field = "speculation.drafts.acceptance_threshold"
        bounds.within(field, drafts.acceptance_threshold, _LEAST_THRESHOLD, 1)
        if not data:
            raise OctavoError.invalid(field, "needs logits")


def _check_pairs(request: pb.GenerateRequest) -> None:
    """A request that asks for nothing just goes without drafts where it cannot have them."""
    config, sampling, output = request.speculation, request.sampling, request.output
    own = {"lookahead": config.HasField("lookahead"), "max_draft_tokens": config.max_draft_tokens}
    others: dict[str, object] = {
        "beam search": beam_width(sampling),
        "a logits processor": request.logits_processor_name or request.logits_callback,
        "output.generation_logits": output.generation_logits,
        "output.normalize_logprobs": output.normalize_logprobs,
        "sampling.top_p_decay": 0 < sampling.top_p_decay < 1,
    }
    asked = next((name for name, is_set in own.items() if is_set), None)
    if config.HasField("drafts"):
        others["speculation.lookahead"] = config.HasField("lookahead")
        others["speculation.max_draft_tokens"] = config.HasField("max_draft_tokens")
        others["request_type"] = request.request_type
        asked = "drafts"
    if asked and (other := next((name for name, is_set in others.items() if is_set), None)):
        raise OctavoError.invalid(f"speculation.{asked}", f"cannot be used with {other}")
