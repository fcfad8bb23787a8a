"""Checks that an adapter matches the served model and fits its caches."""

import os
from collections.abc import Mapping
from pathlib import Path

from octavo_api.adapter_format import (
    LENGTH_BYTES,
    AdapterFormatError,
    StoredModule,
    header_size,
    read_modules,
    read_stored_chat_format,
)
from octavo_api.adapter_pages import lay_out, padded
from octavo_api.v1.worker_pb2 import AdapterCapacity, AdapterModule
from scheduler_service.adapter import Adapter
from scheduler_service.peft.formats.tensors import Tensor
from scheduler_service.peft.refusals import never_fits, refuse


def read_stored(path: Path) -> tuple[bytes, int]:
    """Returns a stored file's header and size, having checked that they agree."""
    with path.open("rb") as file:
        num_bytes = os.fstat(file.fileno()).st_size
        start = file.read(LENGTH_BYTES)
        if header_size(start) > num_bytes:
            raise AdapterFormatError("the stored adapter is cut short")
        header = start + file.read(header_size(start) - LENGTH_BYTES)
    modules = read_modules(header)
    ends = [tensor.end for module in modules.values() for tensor in module.tensors.values()]
    is_complete = all({"a", "weight"} & module.tensors.keys() for module in modules.values())
    if not is_complete or max(ends, default=0) != num_bytes:
        raise AdapterFormatError("the stored adapter does not match its header")
    return header, num_bytes


def describe_stored(path: Path, header: bytes, num_bytes: int, num_pages: int) -> Adapter:
    """Builds the scheduler's view of a stored file, which is named after its digest."""
    max_rank = max(module.rank for module in read_modules(header).values())
    chat = read_stored_chat_format(header)
    return Adapter(
        path.stem, path, num_bytes, max_rank, num_pages, chat.templates, chat.special_tokens
    )


def expected_shape(module: AdapterModule, part: str, rank: int) -> tuple[int, ...]:
    inputs, outputs = module.num_inputs, module.num_outputs
    if part == "weight":
        return (inputs, outputs) if module.is_embedding else (outputs, inputs)
    shape = {"a": (rank, inputs), "b": (outputs, rank)}.get(part, (outputs,))
    return (module.num_experts, *shape) if module.num_experts else shape


def check_shape(tensor: Tensor, shape: tuple[int, ...], rank: int | None) -> None:
    """`rank` is the one in peft's config, if the shape depends on it."""
    if tensor.shape != shape:
        basis = "" if rank is None else f" with rank {rank} (from r or rank_pattern)"
        raise refuse(
            tensor.label,
            f"has shape {list(tensor.shape)}, but the served model{basis} needs {list(shape)}",
        )


def check_base(label: str, digests: Mapping[str, str], module: AdapterModule) -> None:
    if digests and module.weight_digest.hex() not in digests.values():
        raise refuse(
            label,
            "the weight saved with the adapter differs from the served model's. Serve the model "
            "that it was trained on; a weight that was trained belongs in modules_to_save",
        )


def count_pages(stored: Mapping[str, StoredModule], capacity: AdapterCapacity) -> int:
    """Returns the cache pages that an adapter takes. Raises OctavoError if it cannot be served."""
    served = {module.name: module for module in capacity.modules}
    for name, own in stored.items():
        if name not in served:
            raise refuse(name, "the served model has no such module")
        _check_module(own, served[name], capacity)
    num_pages = lay_out(stored, capacity).num_pages
    for tier, size in (("device", capacity.num_device_pages), ("host", capacity.num_host_pages)):
        if num_pages > size:
            raise never_fits(f"it takes {num_pages} pages, and the {tier} cache has {size}")
    return num_pages


def _check_module(own: StoredModule, module: AdapterModule, capacity: AdapterCapacity) -> None:
    for part, tensor in own.tensors.items():
        shape = expected_shape(module, part, own.rank)
        if tensor.shape != shape:
            raise refuse(
                f"{module.name}.{part}",
                f"has shape {list(tensor.shape)}, but the served model needs {list(shape)}",
            )
    check_base(module.name, own.base_digests, module)
    if own.rank > capacity.max_rank and "weight" not in own.tensors:
        raise never_fits(f"{module.name} has rank {own.rank}, over the limit {capacity.max_rank}")
    if padded(max(module.num_inputs, module.num_outputs)) > capacity.page_elements:
        raise never_fits(f"{module.name} is wider than a page")
