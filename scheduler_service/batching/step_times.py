"""Predicts the time of a step of decodes and drafts, from the steps that the worker has timed.

A step's time is a sum of parts, such as reading the weights and reading the KV cache. The model's
sizes give a first estimate of each part, and a regression on measured steps corrects them.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# These first estimates are shares of the time that one token takes. Having any drafts at all adds
# the first, and each doubling of a step's tokens adds the second, as matmuls change their kernels.
_DRAFTING_COST = 0.05
_DOUBLING_COST = 0.02
# Steps of about the same size are one kind, which counts in the regression by its median step.
_MAX_KINDS = 64
_STEPS_PER_KIND = 5
_LEAST_STEPS_PER_KIND = 3
_STEPS_PER_FIT = 16
# A kind is forgotten after so many other steps. If it was slow by chance, it is then tried again.
_MAX_AGE_STEPS = 2048
# These are the relative errors that a measurement, and each part's first estimate, may have. Having
# drafts is the least certain part, since it is mostly host time, which only a slow device hides.
_MEASUREMENT_ERROR = 0.05
_ESTIMATE_ERRORS = np.array([1, 1, 1, 1, 1, 1, 6, 1])
_LEAST_CORRECTION = 0.2


@dataclass(frozen=True)
class StepSizes:
    """What a worker reads in a step, as shares of the weights that it reads for one token."""

    kv_per_token: float = 0.0
    all_experts: float = 0.0
    # A token goes through this share of the experts.
    expert_share: float = 1.0
    # Computing this many tokens takes about as long as reading the weights.
    free_tokens: int = 128
    # Attention for this many drafts takes about as long as reading their sequence's KV.
    drafts_per_kv_read: int = 8
    draft_cost: float = 0.0  # as in GetInfoResponse


class StepLoad(NamedTuple):
    """The work in a step. To compare several choices of drafts, give arrays."""

    num_decodes: ArrayLike
    num_kv_tokens: ArrayLike  # that the decodes read
    num_drafts: ArrayLike = 0
    num_draft_kv_tokens: ArrayLike = 0  # the sum of each draft's context length
    num_drafter_drafts: ArrayLike = 0  # the most that the worker's drafter makes for a sequence


class _Timing(NamedTuple):
    seconds: float
    load: tuple[int, ...]
    number: int


class StepTimes:
    def __init__(self, sizes: StepSizes) -> None:
        self.last_seconds = 0.0
        self._sizes = sizes
        self._kinds: OrderedDict[tuple[int, ...], deque[_Timing]] = OrderedDict()
        self._corrections = np.ones(len(_ESTIMATE_ERRORS))
        self._num_steps = self._num_fitted = 0

    def observe(self, load: tuple[int, int, int, int, int], seconds: float) -> None:
        """Takes the time of a step without prefills, and the fields of its StepLoad."""
        kind = tuple(map(int.bit_length, load[:3]))
        steps = self._kinds.pop(kind, None) or deque(maxlen=_STEPS_PER_KIND)
        steps.append(_Timing(seconds, load, self._num_steps))
        self._kinds[kind] = steps
        age = self._num_steps - next(iter(self._kinds.values()))[-1].number
        if len(self._kinds) > _MAX_KINDS or age > _MAX_AGE_STEPS:
            self._kinds.popitem(last=False)
        self.last_seconds = seconds
        self._num_steps += 1

    def predict(self, load: StepLoad) -> Floats:
        """Returns the time in units of its own, so only ratios of results have a meaning."""
        if self._num_steps - self._num_fitted >= _STEPS_PER_FIT:
            self._fit()
        pairs = zip(self._corrections.tolist(), self._parts(load), strict=True)
        return np.asarray(sum(correction * part for correction, part in pairs))

    def _parts(self, load: StepLoad) -> list[Floats]:
        sizes = self._sizes
        num_decodes, num_kv, num_drafts, num_draft_kv, num_drafter_drafts = map(np.asarray, load)
        num_tokens, unused = num_decodes + num_drafts, 1 - sizes.expert_share
        return [
            np.ones_like(num_tokens),
            # Each further token reads those of its experts that no token before it has read.
            sizes.all_experts * (unused - unused**num_tokens),
            num_tokens / sizes.free_tokens,
            _DOUBLING_COST * np.log2(num_tokens),
            sizes.kv_per_token * num_kv,
            sizes.kv_per_token / sizes.drafts_per_kv_read * num_draft_kv,
            np.where(num_drafts > 0, _DRAFTING_COST, 0.0),
            sizes.draft_cost * num_drafter_drafts,
        ]

    def _fit(self) -> None:
        """Uses ridge regression, so that a part which no step has shown keeps its estimate."""
        self._num_fitted = self._num_steps
        kinds = [steps for steps in self._kinds.values() if len(steps) >= _LEAST_STEPS_PER_KIND]
        if not kinds:
            return
        medians = (sorted(steps)[(len(steps) - 1) // 2] for steps in kinds)
        seconds, loads, _ = zip(*medians, strict=True)
        # Dividing by the measured times makes the errors relative.
        parts = np.array(self._parts(StepLoad(*np.array(loads).T))) / seconds
        parts /= parts.sum(axis=0).mean()
        normal = parts @ parts.T + np.diag((_MEASUREMENT_ERROR / _ESTIMATE_ERRORS) ** 2)
        changes = np.linalg.solve(normal, parts @ (1 - parts.sum(axis=0)))
        self._corrections = np.maximum(1 + changes, _LEAST_CORRECTION)
