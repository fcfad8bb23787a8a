"""Which sequences can have drafts."""

from octavo_api.v1.worker_pb2 import SequenceOptions


def takes_drafts(options: SequenceOptions) -> bool:
    """The rest have work on the host, or state, for each token in turn."""
    return not (
        options.num_candidates
        or options.returns_logits
        or options.logits_processor
        or options.normalize_logprobs
        or options.top_p_decay
    )
