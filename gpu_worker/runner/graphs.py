"""Captures the CUDA graphs of a step, and finds the one that a step fits."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from torch import Tensor

from gpu_worker.batch.shapes import StepShape, first_fit
from gpu_worker.device import cuda_graphs


class StepGraphs:
    """The forward pass and sampling are separate graphs, so that logits processors fit between."""

    def __init__(
        self,
        shapes: list[StepShape],
        prepare: Callable[[StepShape], None],
        forward: Callable[[StepShape], Tensor],
        sample: Callable[[int, bool], Tensor],
        has_drafter: bool,
        pool: cuda_graphs.GraphPool,
    ) -> None:
        """`sample` takes the number of rows, and whether any of them are drafts."""
        self._shapes = shapes
        self._row_counts = sorted({shape.rows for shape in shapes})
        functions: dict[StepShape | tuple[int, bool], Callable[[], Tensor]] = {}
        for shape in sorted(shapes, reverse=True):
            functions[shape] = partial(forward, shape)
            for has_drafts in {False, has_drafter}:
                functions[shape.rows, has_drafts] = partial(sample, shape.rows, has_drafts)
        self._replays = cuda_graphs.capture(
            functions, lambda key: prepare(key) if isinstance(key, StepShape) else None, pool
        )

    def fit(self, needed: StepShape) -> StepShape | None:
        """Return the preferred captured shape that holds a step, if there is one."""
        return first_fit(self._shapes, needed)

    def forward(self, shape: StepShape) -> Tensor:
        return self._replays[shape]()

    def sampler(self, num_rows: int, has_drafts: bool) -> Callable[[], Tensor] | None:
        """Return the sampling graph. A worker with no drafter has none for a caller's drafts."""
        padded = self._row_counts[bisect_left(self._row_counts, num_rows)]
        return self._replays.get((padded, has_drafts))
