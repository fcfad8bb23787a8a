"""CUDA graphs, and those of the two halves of a step."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from gpu_worker.batch.shapes import StepShape

K = TypeVar("K")
T = TypeVar("T")


class _Graph(Generic[T]):
    def __init__(self, run: Callable[[], T], pool: "torch.cuda._POOL_HANDLE") -> None:
        self._graph = torch.cuda.CUDAGraph(keep_graph=True)
        # torch.cuda.graph would also collect garbage and empty the allocator, for every shape.
        self._graph.capture_begin(pool, capture_error_mode="thread_local")
        self._output = run()
        self._graph.capture_end()

    def build(self, device_index: int) -> Self:
        """The slow part, which needs no GIL."""
        torch.cuda.set_device(device_index)
        self._graph.instantiate()
        return self

    def __call__(self) -> T:
        self._graph.replay()
        return self._output


def capture(
    functions: Mapping[K, Callable[[], T]], prepare: Callable[[K], None] = lambda _: None
) -> dict[K, Callable[[], T]]:
    """Give the largest first. The graphs share memory: an output lasts until the next replay."""
    graphs: dict[K, Callable[[], T]] = {}
    pool, device_index = torch.cuda.graph_pool_handle(), torch.cuda.current_device()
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


class StepGraphs:
    """Forward and sampling are apart, so that host work on the logits can go between them."""

    def __init__(
        self,
        shapes: list[StepShape],
        prepare: Callable[[StepShape], None],
        forward: Callable[[StepShape], Tensor],
        sample: Callable[[int, bool], Tensor],
        has_drafter: bool,
    ) -> None:
        """`sample` takes a number of rows, and whether any are drafts."""
        self._shapes = shapes
        functions: dict[StepShape | tuple[int, bool], Callable[[], Tensor]] = {}
        for shape in sorted(shapes, reverse=True):
            functions[shape] = partial(forward, shape)
            for has_drafts in {False, has_drafter}:
                functions[shape.rows, has_drafts] = partial(sample, shape.rows, has_drafts)
        self.replay = capture(
            functions, lambda key: prepare(key) if isinstance(key, StepShape) else None
        )

    def fit(self, needed: StepShape) -> StepShape | None:
        fitting = (shape for shape in self._shapes if shape.tokens >= needed.tokens)
        return next((shape for shape in fitting if shape.holds(needed)), None)
