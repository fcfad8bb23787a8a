"""Imports what peft saved for the embedding and the head, which a trainer may have resized."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from octavo_api.adapter_pages import base_vocab_size, part_shapes
from octavo_api.v1.worker_pb2 import AdapterCapacity, AdapterModule
from scheduler_service.peft.formats.fit import check_base, check_shape, check_vocab_size
from scheduler_service.peft.formats.peft_config import PeftConfig
from scheduler_service.peft.formats.stored_file import ImportedModule
from scheduler_service.peft.formats.tensors import ComputedTensor, Floats, Tensor
from scheduler_service.peft.refusals import refuse

_INDICES = "trainable_token_indices"
_WHOLE_ROLES = ("weight", "base", "duplicate")


@dataclass
class SavedModule:
    """A module's tensors in a peft file, by role.

    Besides the stored format's parts, "base" is a copy of the weight that the adapter was trained
    on, and "duplicate" is a second copy of "weight".
    """

    module: AdapterModule
    spelling: str
    tensors: dict[str, Tensor]
    rank: int = 0
    scale: float = 1.0


def import_vocabulary(
    saved: Mapping[str, SavedModule], capacity: AdapterCapacity, config: PeftConfig
) -> dict[str, ImportedModule]:
    ends = [
        saved.get(module.name) or SavedModule(module, module.name, {})
        for module in capacity.modules
        if module.is_embedding or module.is_head
    ]
    token_ids = [config.trained_token_ids(end.spelling, end.module.is_embedding) for end in ends]
    is_tied = len(ends) == 2 and ends[0].module.weight_digest == ends[1].module.weight_digest
    if is_tied:
        _follow_embedding(ends[0], ends[1], token_ids)
    imported = [_import(end, ids, config) for end, ids in zip(ends, token_ids, strict=True)]
    if config.ties_weights and is_tied and not _are_tied(*(it.tensors for it in imported)):
        raise refuse("ensure_weight_tying", "the embedding's and the head's tensors differ")
    return {
        end.module.name: own
        for end, own in zip(ends, imported, strict=True)
        if own.tensors or own.vocab_size
    }


def _follow_embedding(
    embedding: SavedModule, head: SavedModule, token_ids: list[tuple[int, ...]]
) -> None:
    """Gives a tied head the embedding's new rows, which peft may save only once."""
    if "weight" in head.tensors:
        return
    base = embedding.tensors.get("base")
    if base and _vocab_size(embedding):
        head.tensors.setdefault("base", base)
    if "rows" in embedding.tensors and not token_ids[1]:
        head.tensors.setdefault("rows", embedding.tensors["rows"])
        token_ids[1] = token_ids[0]


def _vocab_size(saved: SavedModule) -> int:
    """Returns the size that the module was resized to, or 0 if it was not."""
    wholes = (saved.tensors[role].shape for role in _WHOLE_ROLES if role in saved.tensors)
    size = next((shape[0] for shape in wholes if shape), 0)
    return 0 if size == base_vocab_size(saved.module) else size


def _import(saved: SavedModule, token_ids: tuple[int, ...], config: PeftConfig) -> ImportedModule:
    module, tensors, vocab_size = saved.module, dict(saved.tensors), _vocab_size(saved)
    if config.saves(module.name) and "weight" not in tensors:
        raise refuse("modules_to_save", f"names {module.name}, whose weight is not in the file")
    if bool(token_ids) != ("rows" in tensors) or (token_ids and "weight" in tensors):
        raise refuse(_INDICES, f"does not agree with the file's tensors for {module.name}")
    shapes = part_shapes(module, saved.rank, len(token_ids), vocab_size)
    for role, tensor in tensors.items():
        shape = shapes["weight" if role in _WHOLE_ROLES else role]
        check_shape(tensor, shape, saved.rank if role in ("a", "b") else None)
        if vocab_size and role in _WHOLE_ROLES:
            check_vocab_size(tensor.label, vocab_size, module)
    size, num_base = shapes["weight"][0], base_vocab_size(module)
    if len(set(token_ids)) < len(token_ids) or max(token_ids, default=0) >= size:
        raise refuse(_INDICES, f"must be different ids below {size}")
    if "magnitude" in tensors and (vocab_size or token_ids):
        raise refuse("use_dora", f"is not supported on {module.name} together with new tokens")

    duplicate, weight = tensors.pop("duplicate", None), tensors.get("weight")
    if duplicate and not (weight and duplicate.digests() == weight.digests()):
        raise refuse(duplicate.label, f"is not the same as {saved.spelling}.weight")
    digests = {}
    if base := tensors.pop("base", None):
        digests = base.rows(0, min(size, num_base)).digests()
        check_base(base.label, digests, module, vocab_size)
        if size > num_base and not weight:
            # The model lacks the rows that resizing made, so they are kept even if untrained.
            untrained = sorted(set(range(num_base, size)).difference(token_ids))
            tensors["rows"] = _join_rows(tensors.get("rows"), base, untrained)
            token_ids += tuple(untrained)
    return ImportedModule(tensors, saved.scale, digests, token_ids, vocab_size)


def _join_rows(trained: Tensor | None, base: Tensor, token_ids: list[int]) -> Tensor:
    def make() -> Iterator[Floats]:
        if trained:
            yield trained.values()
        for token_id in token_ids:
            yield base.rows(token_id, token_id + 1).values()

    count = len(token_ids) + (trained.shape[0] if trained else 0)
    return ComputedTensor(base.label, "F32", (count, base.shape[1]), make=make)


def _are_tied(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> bool:
    if one.keys() != other.keys():
        return False
    return all(
        one[part].digests() == other[part].digests() for part in one.keys() & {"weight", "rows"}
    ) and all(
        np.array_equal(one[part].values(), other[opposite].values().T)
        for part, opposite in (("a", "b"), ("b", "a"))
        if part in one
    )
