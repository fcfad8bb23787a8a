"""Describes to the scheduler each module that adapters can change."""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from gpu_worker.distributed.world import World
from gpu_worker.lora.targets import Target, Targets
from octavo_api.v1 import worker_pb2

_CHUNK_BYTES = 16 << 20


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
    weight = target.matrix().T if target.is_embedding else target.matrix()
    digest = hashlib.sha256()
    if weight.is_cuda:
        torch.cuda.set_device(weight.device)
    # A stream of its own keeps the copies out of any graph that is being captured.
    with torch.cuda.stream(torch.cuda.Stream() if weight.is_cuda else None):
        own = (chunk.cpu() for chunk in weight.view(torch.uint8).flatten().split(_CHUNK_BYTES))
        for chunk in world.chain(own, channel=target.is_head):
            digest.update(chunk.numpy().data)
    return digest.digest()
