"""CUDA graphs of the two halves of a step."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from gpu_worker.runner.shapes import StepShape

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


class StepGraphs:
    """Forward and sampling are apart, so that host work on the logits can go between them.

    The graphs share one memory pool: an output lasts only until the next replay.
    """

    def __init__(
        self,
        shapes: list[StepShape],
        prepare: Callable[[StepShape], None],
        forward: Callable[[StepShape], object],
        sample: Callable[[int], Tensor],
    ) -> None:
        self._shapes = shapes
        self.forward: dict[StepShape, _Graph[object]] = {}
        self.sample: dict[int, _Graph[Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        device_index = torch.cuda.current_device()
        builds: deque[Future[_Graph[Any]]] = deque()
        with ThreadPoolExecutor(1, "graphs") as builder:
            # Largest first, so that the rest fit in the memory that it took.
            for shape in sorted(shapes, reverse=True):
                prepare(shape)
                self.forward[shape] = _Graph(partial(forward, shape), pool)
                builds.append(builder.submit(self.forward[shape].build, device_index))
                if shape.rows not in self.sample:
                    self.sample[shape.rows] = _Graph(partial(sample, shape.rows), pool)
                    builds.append(builder.submit(self.sample[shape.rows].build, device_index))
                # The first replay uploads the graph, which a request should not wait for.
                while builds and builds[0].done():
                    builds.popleft().result()()
        for build in builds:
            build.result()()

    def fit(self, needed: StepShape) -> StepShape | None:
        fitting = (shape for shape in self._shapes if shape.tokens >= needed.tokens)
        return next((shape for shape in fitting if shape.holds(needed)), None)
