"""Packs an adapter's stored file into pages of the adapter cache."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.loading.weights import ALL
from gpu_worker.lora.targets import Target, Targets
from octavo_api.adapter_format import AdapterFormatError, StoredModule, StoredTensor
from octavo_api.adapter_pages import PageLayout, padded
from octavo_api.v1.worker_pb2 import AdapterModule

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Work on a base weight goes in chunks of this size, which bounds the device memory that it takes.
_CHUNK_ELEMENTS = 1 << 23


def check_module(target: AdapterModule, module: StoredModule, num_file_bytes: int) -> None:
    """Raise AdapterFormatError unless the stored module fits its target and can be packed."""
    inputs, outputs, parts = target.num_inputs, target.num_outputs, module.tensors
    shapes: dict[str, tuple[int, ...]] = {}
    if "weight" in parts and (target.is_embedding or target.is_head):
        shapes = {"weight": (inputs, outputs) if target.is_embedding else (outputs, inputs)}
    elif "a" in parts and parts["a"].shape:
        experts = (target.num_experts,) if target.num_experts else ()
        shapes = {"a": (*experts, module.rank, inputs), "b": (*experts, outputs, module.rank)}
        if not experts:
            shapes |= dict.fromkeys(parts.keys() & {"gain", "magnitude"}, (outputs,))
    if not shapes or shapes != {part: tensor.shape for part, tensor in parts.items()}:
        raise AdapterFormatError(f"{target.name} does not have the model's shape")
    for part, tensor in parts.items():
        dtype = _DTYPES.get(tensor.dtype)
        if (
            dtype is None
            or not 0 <= tensor.start < tensor.end <= num_file_bytes
            or tensor.end - tensor.start != math.prod(tensor.shape) * dtype.itemsize
        ):
            raise AdapterFormatError(f"{target.name}.{part} is damaged")


def split_norms(
    data: memoryview,
    stored: dict[str, StoredModule],
    targets: Targets,
    all_reduce: Callable[[Tensor], Tensor],
) -> dict[str, Tensor]:
    """Compute DoRA's norms for row-parallel modules, where each rank has only some inputs."""
    split = [
        (target, module)
        for target in targets.modules
        if (module := stored.get(target.name))
        and "magnitude" in module.tensors
        and target.cut.columns != ALL
    ]
    if not split:
        return {}
    squares = torch.zeros(sum(target.num_outputs for target, _ in split))
    parts = squares.split([target.num_outputs for target, _ in split])
    try:
        for part, (target, module) in zip(parts, split, strict=True):
            factors = _factors(target, _own_tensors(data, target, module), module.scale)
            part.copy_(_norms(target, *factors).square())
    finally:
        # The other ranks wait for this, even if it has failed here.
        squares.copy_(all_reduce(squares).sqrt())
    return {target.name: part for part, (target, _) in zip(parts, split, strict=True)}


def pack(
    data: memoryview,
    stored: dict[str, StoredModule],
    layout: PageLayout,
    targets: Targets,
    norms: dict[str, Tensor],
    get_page: Callable[[int], Tensor],
) -> NDArray[np.int32]:
    """Fill the adapter's pages, and return its row of the device's directory.

    `norms` come from `split_norms`.
    """
    # Modules that the adapter lacks get rank 0, which hides whatever the slot held before.
    directory = np.zeros((len(targets.modules), 4), np.int32)
    for index, target in enumerate(targets.modules):
        if module := stored.get(target.name):
            place = layout.placements[target.name]
            directory[index] = (place.rank, place.first_a, place.first_b, place.gain)
            tensors = _own_tensors(data, target, module)
            a, b = _factors(target, tensors, module.scale)
            _write(get_page, place.first_a, a.flatten(0, -2))
            _write(get_page, place.first_b, b.mT.flatten(0, -2))
            if module.has_gain:
                gains = _gains(target, tensors, a, b, norms.get(target.name))
                # Gains are near 1, where a 16-bit float is coarse.
                _write(get_page, place.gain, gains[None] - 1)
    return directory


def _own_tensors(data: memoryview, target: Target, module: StoredModule) -> dict[str, Tensor]:
    """Cut each of a module's tensors down to the part that this rank holds."""
    cut, tensors = target.cut, {}
    for part, stored in module.tensors.items():
        whole = _view(data, stored)
        if part == "a":
            tensors[part] = whole[..., cut.columns]
        elif part == "weight" and target.is_embedding:
            tensors[part] = whole[cut.columns]
        elif target.layer.num_experts:
            tensors[part] = torch.cat([whole[:, rows] for rows in cut.rows], dim=1)
        else:
            runs = [whole[rows] for rows in cut.rows]
            tensors[part] = torch.cat(runs) if len(runs) > 1 else runs[0]
    return tensors


def _view(data: memoryview, stored: StoredTensor) -> Tensor:
    values = torch.frombuffer(data[stored.start : stored.end], dtype=_DTYPES[stored.dtype])
    return values.view(stored.shape)


def _factors(target: Target, tensors: dict[str, Tensor], scale: float) -> tuple[Tensor, Tensor]:
    """Return LoRA's A and B, with the scale folded into B."""
    if "weight" not in tensors:
        return tensors["a"], tensors["b"].float() * scale
    base = target.matrix().T if target.is_embedding else target.matrix()
    change = torch.empty(base.shape, dtype=base.dtype)
    size = _chunk_rows(base.shape[1])
    for out, new, old in zip(
        *(m.split(size) for m in (change, tensors["weight"], base)), strict=True
    ):
        out.copy_(new.to(old.device, torch.float32) - old)
    identity = torch.eye(base.shape[1])
    return (change.T, identity) if target.is_embedding else (identity, change)


def _gains(
    target: Target, tensors: dict[str, Tensor], a: Tensor, b: Tensor, norms: Tensor | None
) -> Tensor:
    if "gain" in tensors:
        return tensors["gain"].float()
    return tensors["magnitude"].float() / (_norms(target, a, b) if norms is None else norms)


def _norms(target: Target, a: Tensor, b: Tensor) -> Tensor:
    """Return the norm of each row of the adapted weight."""
    size, norms = _chunk_rows(target.num_inputs), []
    for rows, own_b in zip(target.matrix_chunks(size), b.split(size), strict=True):
        a = a.to(rows.device, torch.float32)
        norms.append(torch.addmm(rows.float(), own_b.to(rows.device), a).norm(dim=1))
    return torch.cat(norms).cpu()


def _chunk_rows(num_columns: int) -> int:
    return max(_CHUNK_ELEMENTS // num_columns, 1)


def _write(get_page: Callable[[int], Tensor], first: int, vectors: Tensor) -> None:
    width = vectors.shape[1]
    length = padded(width)
    per_page = len(get_page(0)) // length
    while len(vectors):
        page, index = divmod(first, per_page)
        run, vectors = vectors[: per_page - index], vectors[per_page - index :]
        get_page(page)[index * length :][: len(run) * length].view(-1, length)[:, :width] = run
        first += len(run)
