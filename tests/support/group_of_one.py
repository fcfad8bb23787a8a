"""Prints a model's outputs without tensor parallelism, and then as a group of one rank.

It is a program, because a process group with captured graphs cannot safely be torn down.
"""

import json
import os
import socket
import sys
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import torch
import torch.distributed as dist

from gpu_worker.distributed.world import World
from tests.support.in_process import Engine

calls = Counter()


class GroupOfOne(World):
    def use_device(self):
        super().use_device()
        listener = socket.create_server(("127.0.0.1", 0))
        self.place = replace(self.place, port=listener.getsockname()[1], listener=listener.detach())
        self._connect()
        self._connect_devices()


def count_calls(name):
    collective = getattr(dist, name)

    def counted(*arguments, **keywords):
        is_captured = torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
        calls[f"captured {name}" if is_captured else name] += 1
        return collective(*arguments, **keywords)

    setattr(dist, name, counted)


def outputs(engine):
    options = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}
    results = engine.generate_all([(list(range(5, 5 + n)), options) for n in (3, 40, 200)])
    return [[list(it.token_ids), list(it.logprobs)] for it in results]


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    folder, settings = sys.argv[1], json.loads(sys.argv[2])
    report = {"alone": outputs(Engine(folder, **settings))}
    for name in ("all_reduce", "all_gather", "broadcast"):
        count_calls(name)
    with patch("gpu_worker.startup.replica.World", GroupOfOne):
        engine = Engine(folder, **settings)
    report["backend"] = dist.get_backend(engine.runner._model.shard.peers)
    report["at_start"] = dict(calls)
    calls.clear()
    report |= {"group": outputs(engine), "in_steps": dict(calls)}
    print(json.dumps(report), flush=True)
    os._exit(0)
