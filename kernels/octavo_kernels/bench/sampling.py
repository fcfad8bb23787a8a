"""The cases of sampling. A call is all that lies between the logits and the tokens."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from octavo_kernels.bench.case import Call, Case, Setup, Work
from octavo_kernels.runtime.tensors import SamplingTables
from octavo_kernels.sampling import find_thresholds, sample

# Each setting is a temperature, a top-k and a top-p.
_KINDS = {
    "greedy": (0.0, 0, 1.0),
    "top-k 50 and top-p 0.95": (0.8, 50, 0.95),
    "top-p 0.95": (0.8, 0, 0.95),
}
_LOGIT_STD = 2.0


def sampling_cases(setup: Setup) -> list[Case]:
    return [
        Case(f"sampling {name}, rows={num_rows}", partial(_sampling, setup, num_rows, *config), 1)
        for name, config in _KINDS.items()
        for num_rows in (1, setup.sizes.num_rows)
    ]


def _sampling(setup: Setup, num_rows: int, temperature: float, top_k: int, top_p: float) -> Work:
    def floats(value: float) -> Tensor:
        return torch.full((num_rows,), value, dtype=torch.float32, device=setup.device)

    tables = SamplingTables(
        temperature=floats(temperature),
        top_k=setup.ints([top_k] * num_rows),
        top_p=floats(top_p),
        min_p=floats(0.0),
        seed=setup.ints(np.arange(2 * num_rows).reshape(num_rows, 2)),
        num_valid_ids=setup.ints([setup.sizes.vocab] * num_rows),
    )
    slots, positions = setup.ints(np.arange(num_rows)), setup.ints([1] * num_rows)

    def run(logits: Tensor) -> tuple[Tensor, Tensor]:
        thresholds = find_thresholds(logits, slots, tables)
        return sample(logits, None, thresholds, slots, positions, tables, None)

    def calls() -> Iterator[Call]:
        while True:
            yield partial(run, setup.random(num_rows, setup.sizes.vocab, std=_LOGIT_STD))

    return Work(calls(), num_rows * setup.sizes.vocab * setup.dtype.itemsize)
