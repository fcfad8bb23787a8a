"""Starts workers on meta tensors as if on an H200, and finds the kernels that warm-up misses.

It changes Triton and PyTorch for good, so it runs as a process of its own. Its argument is JSON: a
list of pairs of a model's folder and a worker's settings. It prints a line of JSON for each pair.
"""

import json
import sys
from unittest.mock import patch

import torch
import torch._dynamo  # Meta tensors import these two, which need the real `torch.Generator`.
import torch.distributed.tensor
import triton

from gpu_worker.distributed.world import World
from gpu_worker.startup import replica
from octavo_api.settings.core import WorkerSettings, select
from octavo_kernels.aot.cases import META
from octavo_kernels.aot.compiler import TARGETS, use_absent_card

SETTINGS = {"dtype": "bfloat16", "random_weights": True, "kv_blocks": 256, "kv_host_bytes": 0}
# These are first in their classes of token counts, where warm-up runs the last.
TOKEN_COUNTS = (3, 17, 33, 65, 129, 225, 257, 513, 641, 2049)


class Started(Exception):
    """Carries the runner out of `start_replica`, whose later stages need real tensors."""


def start_runner(folder, settings):
    def make_runner(*arguments, make=replica._make_runner):
        raise Started(make(*arguments))

    try:
        with patch.object(replica, "_make_runner", make_runner):
            replica.start_replica(folder, select(WorkerSettings, SETTINGS | settings))
    except Started as started:
        return started.args[0]


def record_variants(run):
    """Returns the kernel's name for each variant that `run` launches. Nothing is compiled."""
    variants = {}

    def skip_launch(fn, compile, **_):
        variants[compile["specialization_data"]] = f"{fn.module}.{fn.name}"
        return True

    triton.knobs.runtime.jit_cache_hook = skip_launch
    run()
    return variants


def run_steps(runner):
    """Launches what a graph's capture, or a step with no graph, would at each size."""
    largest = runner._inputs.largest
    for tokens in (it for it in TOKEN_COUNTS if it < largest.tokens):
        shape = largest._replace(tokens=tokens, rows=min(tokens, largest.rows))
        if tokens <= runner.limits.max_graph_tokens:
            runner._warm_up_matmuls(shape)
        for has_adapters in {False, largest.has_adapters}:
            runner._forward(shape._replace(has_adapters=has_adapters))


def check(folder, settings):
    runners = []
    record_variants(lambda: runners.append(start_runner(folder, settings)))
    warm = record_variants(runners[0].warm_up)
    later = record_variants(lambda: run_steps(runners[0]))
    late = [name for variant, name in later.items() if variant not in warm]
    return {"warm": sorted(warm.values()), "late": late}


def main():
    use_absent_card(TARGETS["sm_90"].card)
    World.use_device = lambda world: setattr(world, "device", META)
    replica.start_describing = lambda *_: []
    # Meta tensors have no values to draw or to compare, and no FP8 matmul.
    generator = type("Generator", (), {"device": META, "manual_seed": lambda self, _: self})
    torch.Generator = lambda _=None: generator()
    torch.Tensor.normal_ = torch.Tensor.bernoulli_ = lambda self, *_, **__: self
    torch.randint = lambda *args, randint=torch.randint, generator=None, **kw: randint(*args, **kw)
    torch.equal = lambda *_: True
    torch._scaled_mm = lambda a, b, *_, out_dtype, **__: a.new_empty(
        len(a), b.shape[1], dtype=out_dtype
    )
    with torch.inference_mode():
        for folder, settings in json.loads(sys.argv[1]):
            print(json.dumps(check(folder, settings)), flush=True)


if __name__ == "__main__":
    main()
