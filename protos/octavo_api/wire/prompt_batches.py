"""Batches of prompts to embed or score, which spread the cost of a request over many inputs."""

from collections.abc import Iterable, Iterator, Sequence

from octavo_api.v1.request_pb2 import GenerateRequest, Prompt

MAX_BATCH_PROMPTS = 128
# Clients stay below this, so that long texts are still tokenised and routed one by one.
_BATCH_BYTES = 128 << 10


def prompts_in(prompt: Prompt) -> Sequence[Prompt]:
    """Returns the prompts of a batch, or else the prompt itself."""
    return prompt.batch.prompts if prompt.HasField("batch") else [prompt]


def num_prompts(request: GenerateRequest) -> int:
    return len(request.prompt.batch.prompts) or 1


def batch_requests(prompts: Iterable[Prompt], base: GenerateRequest) -> Iterator[GenerateRequest]:
    """Yields copies of `base` that hold the prompts in order. Its prompt's options go to each."""
    prompt_options = base.prompt
    for group in _groups(prompts):
        request = GenerateRequest()
        request.CopyFrom(base)
        request.ClearField("prompt")
        for prompt in group:
            own = request.prompt.batch.prompts.add() if len(group) > 1 else request.prompt
            own.CopyFrom(prompt)
            own.MergeFrom(prompt_options)
        yield request


def _groups(prompts: Iterable[Prompt]) -> Iterator[list[Prompt]]:
    group: list[Prompt] = []
    num_bytes = 0
    for prompt in prompts:
        size = prompt.ByteSize()
        if group and (len(group) == MAX_BATCH_PROMPTS or num_bytes + size > _BATCH_BYTES):
            yield group
            group, num_bytes = [], 0
        group.append(prompt)
        num_bytes += size
    if group:
        yield group
