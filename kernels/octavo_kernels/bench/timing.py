"""The time of one call."""

import statistics
import time
from itertools import islice

import torch

from octavo_kernels.bench.case import Call, Work

_L2_SIZES_PER_GRAPH = 16
_L2_SIZES_PER_FLUSH = 8
_MIN_CALLS, _MAX_CALLS = 2, 128
# This is long enough for the clocks to settle under a heavy kernel.
_REPLAY_SECONDS = 0.2
_MIN_REPLAYS, _MAX_REPLAYS = 5, 100
_CPU_REPEATS = 3


def seconds_per_call(work: Work, device: torch.device) -> float:
    if device.type != "cuda":
        return _on_cpu(next(work.calls))
    # This frees the previous case, whose pool may have taken half the memory.
    torch.cuda.empty_cache()
    l2_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    count = min(max(-(-_L2_SIZES_PER_GRAPH * l2_bytes // work.num_bytes), _MIN_CALLS), _MAX_CALLS)
    calls = list(islice(work.calls, count))
    flush = torch.zeros(_L2_SIZES_PER_FLUSH * l2_bytes // 4, device=device)
    return _in_graph(calls, flush) / len(calls)


def _on_cpu(call: Call) -> float:
    seconds = []
    for _ in range(_CPU_REPEATS):
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _in_graph(calls: list[Call], flush: torch.Tensor) -> float:
    """The current stream must not be the default one, which cannot be captured."""
    # Triton compiles, and cuBLAS and cuDNN allocate, which a capture forbids.
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        # The results are kept, so that each call writes to new addresses and not to ones in L2.
        outputs = [call() for call in calls]
    first = _replay(graph, flush, 2)[-1]
    count = min(max(int(_REPLAY_SECONDS / first), _MIN_REPLAYS), _MAX_REPLAYS)
    seconds = statistics.median(_replay(graph, flush, count))
    outputs.clear()
    return seconds


def _replay(graph: torch.cuda.CUDAGraph, flush: torch.Tensor, count: int) -> list[float]:
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in pairs:
        # This read empties L2 even of a small working set, and hides the graph's launch.
        flush.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairs]
