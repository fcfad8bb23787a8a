"""Checks a request's batch of prompts, and packs them into the sequences that run it.

A sequence costs the planner and the worker much the same whatever its length, so each holds
several short inputs.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1.worker_pb2 import Encoding
from octavo_api.wire.columns import pack_ints
from octavo_api.wire.prompt_batches import MAX_BATCH_PROMPTS
from octavo_api.wire.scoring import is_pooled

T = TypeVar("T")
R = TypeVar("R")

# A step holds several packs, so that it can be filled, and shared between tenants.
_PACKS_PER_STEP = 4
_MIN_PACK_TOKENS = 2048


def check_batch(request: pb.GenerateRequest) -> None:
    """Checks what applies to the batch as a whole."""
    prompt, field = request.prompt, "prompt.batch"
    if not is_pooled(request) or request.output.encoder_output:
        problem = "needs output.embedding or output.scores, without output.encoder_output"
        raise OctavoError.invalid(field, problem)
    if request.encoder.HasField("output_len"):
        raise OctavoError.invalid("encoder.output_len", "is for a single prompt")
    if not 0 < len(prompt.batch.prompts) <= MAX_BATCH_PROMPTS:
        raise OctavoError.invalid(field, f"must have 1 to {MAX_BATCH_PROMPTS} prompts")
    for option, _ in prompt.ListFields():
        if option.name != "batch":
            raise OctavoError.invalid(f"prompt.{option.name}", "must be set in each of the batch")


def map_prompts(function: Callable[[T], R], prompts: Iterable[T]) -> list[R]:
    """Applies a function to each of a request's prompts. An error says which was at fault."""
    results: list[R] = []
    try:
        for prompt in prompts:
            results.append(function(prompt))
    except OctavoError as error:
        error.prompt_index = len(results)
        raise
    return results


def pack_encodings(
    inputs: Sequence["array[int]"], language: int, max_step_tokens: int
) -> list[Encoding]:
    """Joins neighbouring inputs. One that is longer than a pack stays alone."""
    limit = min(max(_MIN_PACK_TOKENS, max_step_tokens // _PACKS_PER_STEP), max_step_tokens)
    packs: list[list[array[int]]] = []
    room = 0
    for token_ids in inputs:
        if len(token_ids) > room:
            packs.append([])
            room = limit
        packs[-1].append(token_ids)
        room -= len(token_ids)
    return [
        Encoding(
            num_tokens=sum(map(len, pack)),
            token_ids=b"".join(pack),
            language=language,
            lengths=pack_ints([*map(len, pack)]) if len(pack) > 1 else b"",
        )
        for pack in packs
    ]
