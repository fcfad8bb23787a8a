"""Describes to the scheduler each module that adapters can change."""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from gpu_worker.distributed.world import World
from gpu_worker.lora.targets import Target, Targets
from octavo_api.v1 import worker_pb2

_CHUNK_ROWS = 2048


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
        module.weight_digest = _digest(target, world)
    return module


def _digest(target: Target, world: World) -> bytes:
    digest, is_cuda = hashlib.sha256(), world.device.type == "cuda"
    if is_cuda:
        torch.cuda.set_device(world.device)
    # A stream of its own keeps the copies out of any graph that is being captured.
    with torch.cuda.stream(torch.cuda.Stream() if is_cuda else None):
        if target.is_embedding:
            chunks = iter(target.matrix().T.split(_CHUNK_ROWS))
        else:
            # A quantised head is too large to dequantise all at once.
            chunks = target.matrix_chunks(_CHUNK_ROWS)
        own = (chunk.cpu().view(torch.uint8).flatten() for chunk in chunks)
        for chunk in world.chain(own, channel=target.is_head):
            digest.update(chunk.numpy().data)
    return digest.digest()
