"""Checks what a client says that it has already received."""

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.resume import has_logits
from scheduler_service.admission import bounds
from scheduler_service.model.served_model import ServedModel
from scheduler_service.output.beam_search import beam_width

# Each is detokenised again, on the planner's thread.
MAX_RESUMED_TOKENS = 1 << 17


def check_resume(request: pb.GenerateRequest, model: ServedModel) -> None:
    resume, sampling = request.resume, request.sampling
    if not resume.HasField("origin"):
        if resume.ByteSize():
            raise OctavoError.invalid("resume.origin", "must be the first response's")
        return
    if has_logits(request):
        raise OctavoError.invalid("resume", "cannot be used with logits or a logits_callback")
    if resume.origin.model_digest != model.digest:
        message = "resume.origin: the stream began on other weights than this server's"
        raise OctavoError(grpc.StatusCode.FAILED_PRECONDITION, message, "resume.origin")
    if bool(resume.origin.adapter_digest) != request.HasField("lora"):
        raise OctavoError.invalid("resume.origin", "has an adapter just if the request has one")
    field, indices = "resume.sequences", [sequence.index for sequence in resume.sequences]
    if indices and beam_width(sampling):
        raise OctavoError.invalid(field, "must be empty, since a beam search starts again")
    count = sampling.num_sequences or 1
    if len(set(indices).intersection(range(count))) < len(indices):
        raise OctavoError.invalid(field, f"each needs an index of its own, below {count}")
    num_tokens = sum(len(sequence.token_ids) for sequence in resume.sequences)
    bounds.at_most(field, num_tokens, MAX_RESUMED_TOKENS, "tokens")
    for sequence in resume.sequences:
        bounds.ids_below(field, sequence.token_ids, model.vocab_size)
