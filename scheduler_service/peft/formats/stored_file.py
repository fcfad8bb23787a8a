"""Writes the format of octavo_api.adapter_format. Equal adapters give equal bytes."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from octavo_api.adapter_format import (
    CHAT_VERSION,
    EXPERTS_VERSION,
    LENGTH_BYTES,
    METADATA_KEY,
    PLAIN_VERSION,
    ChatFormat,
)
from scheduler_service.peft.formats.tensors import ITEM_BYTES, Tensor

_DATA_ALIGNMENT = 64


@dataclass(frozen=True)
class ImportedModule:
    tensors: dict[str, Tensor]  # The keys are "a", "b", "magnitude", "gain" or "weight".
    scale: float = 1.0
    base_digests: dict[str, str] = field(default_factory=dict)


class StoredFile:
    """A file to be written. Its header and size can be checked before any weight is read."""

    def __init__(self, modules: Mapping[str, ImportedModule], chat: ChatFormat) -> None:
        named = {
            f"{name}.{part}": tensor
            for name, module in modules.items()
            for part, tensor in module.tensors.items()
        }
        # The widest types come first, so that every tensor is aligned without gaps.
        order = sorted(named, key=lambda key: (-ITEM_BYTES[named[key].stored_dtype], key))
        self._tensors = [named[key] for key in order]
        entries: dict[str, Any] = {"__metadata__": {METADATA_KEY: _manifest(modules, chat)}}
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


def _manifest(modules: Mapping[str, ImportedModule], chat: ChatFormat) -> str:
    entries: dict[str, dict[str, Any]] = {}
    for name, module in modules.items():
        entries[name] = {"scale": module.scale}
        if module.base_digests:
            entries[name]["base_digests"] = module.base_digests
    if chat.templates:
        own = {"chat_templates": chat.templates, "special_tokens": chat.special_tokens}
        return _canonical({"version": CHAT_VERSION, "modules": entries, **own})
    has_experts = any(len(it.shape) == 3 for own in modules.values() for it in own.tensors.values())
    version = EXPERTS_VERSION if has_experts else PLAIN_VERSION
    return _canonical({"version": version, "modules": entries})


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
