"""Checks that an adapter matches the served model and fits its caches."""

import os
from collections.abc import Mapping
from pathlib import Path

from octavo_api.adapter_format import (
    LENGTH_BYTES,
    AdapterFormatError,
    StoredModule,
    header_size,
    read_generation_settings,
    read_modules,
    read_stored_chat_format,
)
from octavo_api.adapter_pages import (
    base_vocab_size,
    exceeds_rank,
    lay_out,
    padded,
    stored_classifier_problem,
    stored_shapes,
)
from octavo_api.v1.worker_pb2 import AdapterCapacity, AdapterModule
from scheduler_service.adapter import Adapter
from scheduler_service.peft.formats.tensors import Tensor
from scheduler_service.peft.refusals import never_fits, refuse

_DIGEST_BYTES = 32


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
    is_complete = all(_is_complete(module) for module in modules.values())
    if not is_complete or max(ends, default=0) != num_bytes:
        raise AdapterFormatError("the stored adapter does not match its header")
    return header, num_bytes


def _is_complete(module: StoredModule) -> bool:
    parts = module.tensors
    return bool(parts or module.vocab_size) and ("a" in parts) == ("b" in parts)


def describe_stored(path: Path, header: bytes, num_bytes: int, num_pages: int) -> Adapter:
    """Builds the scheduler's view of a stored file, which is named after its digest."""
    modules, chat = read_modules(header).values(), read_stored_chat_format(header)
    return Adapter(
        path.stem,
        path,
        num_bytes,
        max(module.rank for module in modules),
        num_pages,
        chat.templates,
        chat.special_tokens,
        read_generation_settings(header),
        max(module.vocab_size for module in modules),
        max(module.num_labels for module in modules),
    )


def check_shape(tensor: Tensor, shape: tuple[int, ...], rank: int | None) -> None:
    """`rank` is the one in peft's config, if the shape depends on it."""
    if tensor.shape != shape:
        basis = "" if rank is None else f" with rank {rank} (from r or rank_pattern)"
        raise refuse(
            tensor.label,
            f"has shape {list(tensor.shape)}, but the served model{basis} needs {list(shape)}",
        )


def check_vocab_size(label: str, vocab_size: int, module: AdapterModule) -> None:
    num_added = vocab_size - base_vocab_size(module)
    if num_added > module.num_spare_ids:
        raise refuse(
            label,
            f"has {vocab_size} rows, and the served model has {base_vocab_size(module)}. To serve "
            f"added tokens, start the workers with --adapter-extra-vocab-size {num_added} or more",
        )
    if -num_added > len(module.shorter_digests) // _DIGEST_BYTES:
        raise refuse(label, f"has {vocab_size} rows, far fewer than the served model's")


def check_base(
    label: str, digests: Mapping[str, str], module: AdapterModule, vocab_size: int
) -> None:
    """The digests are of the first `vocab_size` rows, or of all if the model has no more."""
    served = module.weight_digest
    if vocab_size and (num_cut := base_vocab_size(module) - vocab_size) > 0:
        served = module.shorter_digests[(num_cut - 1) * _DIGEST_BYTES : num_cut * _DIGEST_BYTES]
    if digests and served.hex() not in digests.values():
        raise refuse(
            label,
            "the weight saved with the adapter differs from the served model's. Serve the model "
            "that it was trained on; a weight that was trained belongs in modules_to_save",
        )


def count_pages(stored: Mapping[str, StoredModule], capacity: AdapterCapacity) -> int:
    """Returns the cache pages that an adapter takes. Raises OctavoError if it cannot be served."""
    served = {module.name: module for module in capacity.modules}
    if problem := stored_classifier_problem(stored, capacity):
        raise refuse(*problem)
    for name, own in stored.items():
        if own.is_classifier:
            continue
        if name not in served:
            raise refuse(name, "the served model has no such module")
        _check_module(own, served[name], capacity)
    num_pages = lay_out(stored, capacity).num_pages
    for tier, size in (("device", capacity.num_device_pages), ("host", capacity.num_host_pages)):
        if num_pages > size:
            raise never_fits(f"it takes {num_pages} pages, and the {tier} cache has {size}")
    return num_pages


def _check_module(own: StoredModule, module: AdapterModule, capacity: AdapterCapacity) -> None:
    if own.vocab_size:
        check_vocab_size(module.name, own.vocab_size, module)
    shapes = stored_shapes(module, own)
    for part, tensor in own.tensors.items():
        if tensor.shape != (shape := shapes.get(part, ())):
            raise refuse(
                f"{module.name}.{part}",
                f"has shape {list(tensor.shape)}, but the served model needs {list(shape)}",
            )
    check_base(module.name, own.base_digests, module, own.vocab_size)
    if exceeds_rank(module, own, capacity.max_rank):
        raise never_fits(f"{module.name} has rank {own.rank}, over the limit {capacity.max_rank}")
    if padded(max(module.num_inputs, module.num_outputs)) > capacity.page_elements:
        raise never_fits(f"{module.name} is wider than a page")
