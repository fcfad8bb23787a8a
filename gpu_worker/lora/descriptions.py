"""What the scheduler is told of each module that adapters can change."""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from gpu_worker.lora.targets import Target, Targets
from octavo_api.v1 import worker_pb2

_CHUNK_BYTES = 16 << 20


def start_describing(targets: Targets) -> list[Future[worker_pb2.AdapterModule]]:
    """In the background, since hashing the embedding and the head takes seconds."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    threads = ThreadPoolExecutor(2, "describe")
    descriptions = [threads.submit(_describe, target) for target in targets.modules]
    threads.shutdown(wait=False)
    return descriptions


def _describe(target: Target) -> worker_pb2.AdapterModule:
    module = worker_pb2.AdapterModule(
        name=target.name,
        num_inputs=target.num_inputs,
        num_outputs=target.num_outputs,
        is_embedding=target.is_embedding,
        is_head=target.is_head,
    )
    if target.is_vocabulary:
        module.weight_digest = _digest(
            target.matrix().T if target.is_embedding else target.matrix()
        )
    return module


def _digest(weight: Tensor) -> bytes:
    digest = hashlib.sha256()
    if weight.is_cuda:
        torch.cuda.set_device(weight.device)
    # A stream of its own keeps the copies out of any graph that is being captured.
    with torch.cuda.stream(torch.cuda.Stream() if weight.is_cuda else None):
        for chunk in weight.view(torch.uint8).flatten().split(_CHUNK_BYTES):
            digest.update(chunk.cpu().numpy().data)
    return digest.digest()
