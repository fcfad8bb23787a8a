"""Writes the format of octavo_api.adapter_format. Equal adapters give equal bytes."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from octavo_api.adapter_format import (
    CHAT_VERSION,
    CLASSIFIER_VERSION,
    EXPERTS_VERSION,
    LENGTH_BYTES,
    METADATA_KEY,
    PLAIN_VERSION,
    TRAINER_PARTS,
    TRAINER_VERSION,
    ChatFormat,
    GenerationSettings,
)
from scheduler_service.peft.formats.tensors import ITEM_BYTES, Tensor

_DATA_ALIGNMENT = 64


@dataclass(frozen=True)
class ImportedModule:
    tensors: dict[str, Tensor]  # Each key is the last part of a stored name, such as "a".
    scale: float = 1.0
    base_digests: dict[str, str] = field(default_factory=dict)
    token_ids: tuple[int, ...] = ()
    vocab_size: int = 0
    is_classifier: bool = False
    num_labels: int = 0


class ImportedAdapter(NamedTuple):
    modules: dict[str, ImportedModule]
    invocation_tokens: tuple[int, ...] = ()


class StoredFile:
    """A file to be written. Its header and size can be checked before any weight is read."""

    def __init__(
        self,
        modules: Mapping[str, ImportedModule],
        chat: ChatFormat,
        generation: GenerationSettings,
    ) -> None:
        named = {
            f"{name}.{part}": tensor
            for name, module in modules.items()
            for part, tensor in module.tensors.items()
        }
        # The widest types come first, so that every tensor is aligned without gaps.
        order = sorted(named, key=lambda key: (-ITEM_BYTES[named[key].stored_dtype], key))
        self._tensors = [named[key] for key in order]
        manifest = _canonical(_manifest(modules, chat, generation))
        entries: dict[str, Any] = {"__metadata__": {METADATA_KEY: manifest}}
        end = 0
        for key, tensor in zip(order, self._tensors, strict=True):
            start, end = end, end + tensor.num_stored_bytes
            entries[key] = {
                "dtype": tensor.stored_dtype,
                "shape": tensor.shape,
                "data_offsets": [start, end],
            }
        text = _canonical(entries).encode()
        text += b" " * (-(LENGTH_BYTES + len(text)) % _DATA_ALIGNMENT)
        self.header = len(text).to_bytes(LENGTH_BYTES, "little") + text
        self.num_bytes = len(self.header) + end

    def write(self, path: Path) -> str:
        """Checks, hashes and writes in one pass. Returns the digest once the file is on disk."""
        digest = hashlib.sha256(self.header)
        with path.open("wb") as file:
            file.write(self.header)
            for tensor in self._tensors:
                for data in tensor.chunks():
                    digest.update(data)
                    file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return digest.hexdigest()


def _manifest(
    modules: Mapping[str, ImportedModule], chat: ChatFormat, generation: GenerationSettings
) -> dict[str, Any]:
    """Leaves out every empty field, so that what an older version could hold keeps its bytes."""
    entries: dict[str, dict[str, Any]] = {}
    manifest: dict[str, Any] = {"modules": entries}
    versions = {PLAIN_VERSION}
    for name, module in modules.items():
        fields = ("base_digests", "token_ids", "vocab_size", "is_classifier", "num_labels")
        entries[name] = {"scale": module.scale}
        entries[name] |= {key: value for key in fields if (value := getattr(module, key))}
        if any(len(tensor.shape) == 3 for tensor in module.tensors.values()):
            versions.add(EXPERTS_VERSION)
        if module.vocab_size or module.tensors.keys() & TRAINER_PARTS:
            versions.add(TRAINER_VERSION)
        if module.is_classifier:
            versions.add(CLASSIFIER_VERSION)
    if chat.templates:
        manifest |= {"chat_templates": chat.templates, "special_tokens": chat.special_tokens}
        versions.add(CHAT_VERSION)
    if settings := {key: value for key, value in asdict(generation).items() if value}:
        manifest["generation"] = settings
        versions.add(TRAINER_VERSION)
    return manifest | {"version": max(versions)}


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
