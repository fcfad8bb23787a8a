"""Cuts a module's codes down to what one rank wants."""

from dataclasses import replace

from gpu_worker.loading.weights import ALL
from gpu_worker.quantization.codes import Codes
from octavo_api.runtime.process import StartupError


def groups_of(module: str, columns: slice, num_inputs: int, num_groups: int) -> slice:
    """Returns the groups that these inputs make up. A whole row's scale serves any part of it."""
    if num_groups == 1:
        return ALL
    size = num_inputs // num_groups
    start, stop, _ = columns.indices(num_inputs)
    if start % size or stop % size:
        raise StartupError(
            f"--tp gives a rank inputs {start} to {stop} of {module}, "
            f"which cuts one of its quantisation groups of {size}; choose another --tp"
        )
    return slice(start // size, stop // size)


def cut(codes: Codes, rows: slice, columns: slice) -> Codes:
    """Returns those rows and columns. Columns may be cut only where a row has one group."""
    return replace(
        codes,
        values=codes.values[rows, columns],
        scales=codes.scales[rows],
        zeros=None if codes.zeros is None else codes.zeros[rows],
    )
