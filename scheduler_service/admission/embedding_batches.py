"""Checks a request's batch of prompts, and packs them into the sequences that run it.

A sequence costs the planner and the worker much the same whatever its length, so each holds
several short inputs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1.worker_pb2 import Encoding
from octavo_api.wire.columns import pack_ints
from octavo_api.wire.prompt_batches import MAX_BATCH_PROMPTS

# A step holds several packs of this size, so that it can be filled, and shared between tenants.
_PACK_TOKENS = 2048


def check_batch(request: pb.GenerateRequest) -> None:
    """Checks what applies to the batch as a whole."""
    prompt, field = request.prompt, "prompt.batch"
    if not request.output.embedding or request.output.encoder_output:
        raise OctavoError.invalid(field, "needs output.embedding, without output.encoder_output")
    if not 0 < len(prompt.batch.prompts) <= MAX_BATCH_PROMPTS:
        raise OctavoError.invalid(field, f"must have 1 to {MAX_BATCH_PROMPTS} prompts")
    for option, _ in prompt.ListFields():
        if option.name != "batch":
            raise OctavoError.invalid(f"prompt.{option.name}", "must be set in each of the batch")


@contextmanager
def blaming(index: int) -> Iterator[None]:
    """Marks an error that the block raises as the fault of one of the request's prompts."""
    try:
        yield
    except OctavoError as error:
        error.prompt_index = index
        raise


def pack_encodings(inputs: Sequence[Encoding], max_step_tokens: int) -> list[Encoding]:
    """Joins neighbouring inputs. One that is longer than a pack stays alone."""
    limit = min(_PACK_TOKENS, max_step_tokens)
    groups: list[list[Encoding]] = []
    room = 0
    for one in inputs:
        if one.num_tokens > room:
            groups.append([])
            room = limit
        groups[-1].append(one)
        room -= one.num_tokens
    return [_joined(group) if len(group) > 1 else group[0] for group in groups]


def _joined(inputs: Sequence[Encoding]) -> Encoding:
    lengths = [one.num_tokens for one in inputs]
    return Encoding(
        num_tokens=sum(lengths),
        token_ids=b"".join(one.token_ids for one in inputs),
        language=inputs[0].language,
        lengths=pack_ints(lengths),
    )
