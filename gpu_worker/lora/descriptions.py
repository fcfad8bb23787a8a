"""Describes to the scheduler each module that adapters can change."""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import torch

from gpu_worker.distributed.world import World
from gpu_worker.lora.targets import Target, Targets
from octavo_api.adapter_pages import base_vocab_size
from octavo_api.v1 import worker_pb2

_CHUNK_ROWS = 2048
# A trainer that resizes a padded vocabulary to its tokenizer cuts off fewer rows than this.
_MAX_CUT_ROWS = 2048


def start_describing(targets: Targets, world: World) -> list[Future[worker_pb2.AdapterModule]]:
    """Describe the modules in the background, since hashing the embedding and head takes seconds.

    Only the first rank of a stage gets the true digests.
    """
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    threads = ThreadPoolExecutor(2, "describe")
    descriptions = [threads.submit(_describe, target, world) for target in targets.modules]
    threads.shutdown(wait=False)
    return descriptions


def _describe(target: Target, world: World) -> worker_pb2.AdapterModule:
    module = target.whole()
    if target.is_vocabulary:
        *shorter, module.weight_digest = _digests(target, base_vocab_size(module), world)
        module.shorter_digests = b"".join(reversed(shorter))
    return module


def _digests(target: Target, num_rows: int, world: World) -> list[bytes]:
    """Return the digests of ever longer runs of the weight's first rows, up to `num_rows`."""
    digest, is_cuda = hashlib.sha256(), world.device.type == "cuda"
    first = max(num_rows - _MAX_CUT_ROWS, 1)
    if is_cuda:
        torch.cuda.set_device(world.device)
    # A stream of its own keeps the copies out of any graph that is being captured.
    with torch.cuda.stream(torch.cuda.Stream() if is_cuda else None):
        if target.is_embedding:
            chunks = iter(target.matrix().T.split(_CHUNK_ROWS))
        else:
            # A quantised head is too large to dequantise all at once.
            chunks = target.matrix_chunks(_CHUNK_ROWS)
        first_chunk = next(chunks)
        row_bytes = first_chunk[0].nbytes
        own = (it.cpu().view(torch.uint8).flatten() for it in chain([first_chunk], chunks))
        digests: list[bytes] = []
        position = 0
        for chunk in world.chain(own, channel=target.is_head):
            data = chunk.numpy().data
            while data and len(digests) <= num_rows - first:
                end = (first + len(digests)) * row_bytes
                piece, data = data[: end - position], data[end - position :]
                digest.update(piece)
                position += len(piece)
                if position == end:
                    digests.append(digest.digest())
    return digests or [b""]
