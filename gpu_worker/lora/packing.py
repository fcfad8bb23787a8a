"""Packs an adapter's stored file into pages of the adapter cache."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.layers.linear import ABSENT_LOGIT
from gpu_worker.layers.norm import Norm
from gpu_worker.loading.weights import ALL
from gpu_worker.lora.targets import Target, Targets
from octavo_api.adapter_format import AdapterFormatError, StoredModule, StoredTensor
from octavo_api.adapter_pages import NO_GAIN, PageLayout, padded, stored_shapes
from octavo_api.v1.worker_pb2 import AdapterModule

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Work on a base weight goes in chunks of this size, which bounds the device memory that it takes.
_CHUNK_ELEMENTS = 1 << 23


def check_module(target: AdapterModule, module: StoredModule, num_file_bytes: int) -> None:
    """Raise AdapterFormatError unless the stored module fits its target and can be packed."""
    parts = module.tensors
    is_damaged = ("a" in parts) != ("b" in parts) or any(not it.shape for it in parts.values())
    shapes = {} if is_damaged else stored_shapes(target, module)
    num_ids = target.num_inputs * target.is_embedding + target.num_outputs * target.is_head
    if (
        not (parts or module.vocab_size)
        or any(shapes.get(part) != tensor.shape for part, tensor in parts.items())
        or ("rows" in parts) != bool(module.token_ids)
        or not 0 <= module.vocab_size <= num_ids
        or not all(0 <= token_id < num_ids for token_id in module.token_ids)
    ):
        raise AdapterFormatError(f"{target.name} does not have the model's shape")
    check_tensors(target.name, module, num_file_bytes)


def check_tensors(name: str, module: StoredModule, num_file_bytes: int) -> None:
    for part, tensor in module.tensors.items():
        dtype = _DTYPES.get(tensor.dtype)
        if (
            dtype is None
            or not 0 <= tensor.start < tensor.end <= num_file_bytes
            or tensor.end - tensor.start != math.prod(tensor.shape) * dtype.itemsize
        ):
            raise AdapterFormatError(f"{name}.{part} is damaged")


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
            factors = _factors(target, _own_tensors(data, target, module), module)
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
    directory[:, 3] = NO_GAIN
    for index, target in enumerate(targets.modules):
        if module := stored.get(target.name):
            place = layout.placements[target.name]
            directory[index] = (place.rank, place.first_a, place.first_b, place.gain)
            tensors = _own_tensors(data, target, module)
            a, b = _factors(target, tensors, module)
            _write(get_page, place.first_a, a.flatten(0, -2))
            _write(get_page, place.first_b, b.mT.flatten(0, -2))
            if module.has_gain:
                gains = _gain_changes(target, tensors, a, b, norms.get(target.name))
                _write(
                    get_page, place.gain, torch.stack((gains, _offsets(target, tensors, module)))
                )
    return directory


def _own_tensors(data: memoryview, target: Target, module: StoredModule) -> dict[str, Tensor]:
    """Cut each of a module's tensors down to the part that this rank holds."""
    cut, tensors = target.cut, {}
    for part, stored in module.tensors.items():
        whole = _with_every_id(target, part, read_tensor(data, stored))
        if part == "rows":
            tensors[part] = whole
        elif part == "a":
            tensors[part] = whole[..., cut.columns]
        elif part == "weight" and target.is_embedding:
            tensors[part] = whole[cut.columns]
        elif target.layer.num_experts:
            tensors[part] = torch.cat([whole[:, rows] for rows in cut.rows], dim=1)
        else:
            runs = [whole[rows] for rows in cut.rows]
            tensors[part] = torch.cat(runs) if len(runs) > 1 else runs[0]
    return tensors


def _with_every_id(target: Target, part: str, tensor: Tensor) -> Tensor:
    """Pad a tensor with zeros if the adapter's vocabulary is shorter than the served one."""
    cut = target.cut
    if target.is_embedding and part in ("a", "weight"):
        axis, size = int(part == "a"), cut.num_inputs
    elif target.is_head and part not in ("a", "rows"):
        axis, size = 0, cut.num_outputs
    else:
        return tensor
    num_missing = size - tensor.shape[axis]
    later_axes = (0, 0) * (tensor.ndim - 1 - axis)
    return F.pad(tensor, (*later_axes, 0, num_missing)) if num_missing else tensor


def read_tensor(data: memoryview, stored: StoredTensor) -> Tensor:
    values = torch.frombuffer(data[stored.start : stored.end], dtype=_DTYPES[stored.dtype])
    return values.view(stored.shape)


def _factors(
    target: Target, tensors: dict[str, Tensor], module: StoredModule
) -> tuple[Tensor, Tensor]:
    """Return an A and a B whose product is the whole change of the module's weight."""
    if "weight" in tensors:
        return _weight_factors(target, tensors["weight"])
    a, b = torch.zeros(0, target.num_inputs), torch.zeros(target.num_outputs, 0)
    if "a" in tensors:
        a, b = tensors["a"], tensors["b"].float() * module.scale
    if "rows" in tensors:
        more_a, more_b = _row_factors(target, tensors["rows"], module.token_ids)
        a, b = torch.cat((a.float(), more_a)), torch.cat((b, more_b), dim=1)
    return a, b


def _row_factors(target: Target, rows: Tensor, token_ids: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Each replaced row is a change of rank 1, which is zero on the ranks that lack the row."""
    own_ids = target.own_ids
    choices, changes = torch.zeros(len(rows), len(own_ids)), torch.zeros(rows.shape)
    for index, token_id in enumerate(token_ids):
        if token_id in own_ids:
            at = own_ids.index(token_id)
            choices[index, at] = 1
            changes[index] = rows[index].float() - target.token_row(at).cpu()
    return (choices, changes.T) if target.is_embedding else (changes, choices.T)


def _weight_factors(target: Target, weight: Tensor) -> tuple[Tensor, Tensor]:
    base = target.matrix().T if target.is_embedding else target.matrix()
    change = torch.empty(base.shape, dtype=base.dtype)
    size = _chunk_rows(base.shape[1])
    for out, new, old in zip(*(m.split(size) for m in (change, weight, base)), strict=True):
        out.copy_(new.to(old.device, torch.float32) - old)
    identity = torch.eye(base.shape[1])
    return (change.T, identity) if target.is_embedding else (identity, change)


def _gain_changes(
    target: Target, tensors: dict[str, Tensor], a: Tensor, b: Tensor, norms: Tensor | None
) -> Tensor:
    """Return each output's gain less 1, since a 16-bit float is coarse near 1.

    For a norm, return the change of its weight.
    """
    if isinstance(target.layer, Norm) and "norm_weight" in tensors:
        return tensors["norm_weight"].float() + target.layer.shift - target.layer.weight.cpu()
    if "gain" in tensors:
        return tensors["gain"].float() - 1
    if "magnitude" not in tensors:
        return torch.zeros(target.num_outputs)
    norms = _norms(target, a, b) if norms is None else norms
    # The head's spare rows are zero.
    return torch.where(norms > 0, tensors["magnitude"].float() / norms - 1, 0)


def _offsets(target: Target, tensors: dict[str, Tensor], module: StoredModule) -> Tensor:
    offsets = torch.zeros(target.num_outputs)
    # Under row parallelism only the first rank has a bias, so that the all-reduce counts it once.
    if "bias" in tensors and target.bias is not None:
        offsets += tensors["bias"].float() - target.bias.cpu()
    if "b_bias" in tensors and not target.cut.columns.start:
        offsets += tensors["b_bias"].float() * module.scale
    if target.is_head and module.vocab_size:
        # This hides the ids that the adapter cut off, and uncovers the spare ids that it uses.
        ids = torch.arange(target.own_ids.start, target.own_ids.stop)
        is_spare = ids >= target.cut.num_outputs - target.num_spare_ids
        offsets += ABSENT_LOGIT * ((ids >= module.vocab_size).float() - is_spare.float())
    return offsets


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
