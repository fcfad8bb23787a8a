"""Captures functions as CUDA graphs."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Self, TypeAlias, TypeVar

import torch

K = TypeVar("K")
T = TypeVar("T")
GraphPool: TypeAlias = "torch.cuda._POOL_HANDLE"


class _Graph(Generic[T]):
    def __init__(self, run: Callable[[], T], pool: GraphPool) -> None:
        self._graph = torch.cuda.CUDAGraph(keep_graph=True)
        # torch.cuda.graph would also collect garbage and empty the allocator, for every shape.
        self._graph.capture_begin(pool, capture_error_mode="thread_local")
        self._output = run()
        self._graph.capture_end()

    def build(self, device_index: int) -> Self:
        """Instantiate the graph. This is slow and releases the GIL, so another thread does it."""
        torch.cuda.set_device(device_index)
        self._graph.instantiate()
        return self

    def __call__(self) -> T:
        self._graph.replay()
        return self._output


def new_pool() -> GraphPool:
    return torch.cuda.graph_pool_handle()


def capture(
    functions: Mapping[K, Callable[[], T]],
    prepare: Callable[[K], None] = lambda _: None,
    pool: "GraphPool | None" = None,
) -> dict[K, Callable[[], T]]:
    """Capture each function, and return callables that replay them under the same keys.

    The graphs share one memory pool, which is new unless it is given. So list the largest first,
    and use a graph's output before any graph of the pool is replayed again. `prepare` runs outside
    the capture, just before each one.
    """
    graphs: dict[K, Callable[[], T]] = {}
    pool, device_index = pool or new_pool(), torch.cuda.current_device()
    builds: deque[Future[_Graph[T]]] = deque()
    # A replay waits for the other ranks, so it must not begin while they may wait in a capture.
    is_alone = not torch.distributed.is_initialized()
    with ThreadPoolExecutor(1, "graphs") as builder:
        for key, function in functions.items():
            prepare(key)
            graphs[key] = graph = _Graph(function, pool)
            builds.append(builder.submit(graph.build, device_index))
            # The first replay uploads the graph, which a request should not wait for.
            while is_alone and builds and builds[0].done():
                builds.popleft().result()()
    for build in builds:
        build.result()()
    return graphs
