"""Which requests can have their context phase on one worker, and the rest on another."""

from math import isfinite

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from scheduler_service.admission import bounds
from scheduler_service.admission.kv_rules import NO_REUSE
from scheduler_service.model.served_model import RequestLimits, ServedModel
from scheduler_service.output.beam_search import beam_width


def can_split(request: pb.GenerateRequest) -> bool:
    return not any(is_set for _, is_set in _obstacles(request))


def check_request_type(
    request: pb.GenerateRequest, model: ServedModel, limits: RequestLimits
) -> None:
    if request.request_type not in pb.RequestType.values():
        raise OctavoError.invalid("request_type", f"{request.request_type} is not a type")
    field, params = "context_phase_params", request.context_phase_params
    if request.HasField("context_phase_params") != (
        request.request_type == pb.REQUEST_TYPE_GENERATION_ONLY
    ):
        raise OctavoError.invalid(field, "must be set just if the request is generation-only")
    bounds.ids_below(f"{field}.first_token_id", [params.first_token_id], model.vocab_size)
    if not isfinite(params.first_logprob):
        raise OctavoError.invalid(f"{field}.first_logprob", "must be finite")
    if not limits.has_block_reuse:
        raise OctavoError.invalid("request_type", NO_REUSE)
    not_in_params = [
        ("output.top_logprobs", request.output.top_logprobs),
        ("output.normalize_logprobs", request.output.normalize_logprobs),
    ]
    problem = "cannot be used in a context-only or generation-only request"
    bounds.refuse_any([*_obstacles(request), *not_in_params], problem)


def _obstacles(request: pb.GenerateRequest) -> list[tuple[str, object]]:
    output = request.output
    return [
        ("sampling.beam_width", beam_width(request.sampling)),
        ("sampling.num_sequences", request.sampling.num_sequences > 1),
        ("output.prompt_logprobs", output.prompt_logprobs),
        ("output.context_logits", output.context_logits),
        ("output.generation_logits", output.generation_logits),
        ("logits_callback", request.logits_callback),
        # It may keep state for the request, in the worker's process.
        ("logits_processor_name", request.logits_processor_name),
        ("kv_cache.pin_ms", request.kv_cache.pin_ms),
        ("kv_cache.return_block_ids", request.kv_cache.return_block_ids),
    ]
