"""The one format in which adapters are stored and sent to workers.

It is a safetensors file. Its metadata has the one key "octavo_adapter", whose value is JSON:

    {"version": 1, "modules": {MODULE: {"scale": 2.0, "base_digests": {"float32": HEX, ...}}}}

MODULE is a name in transformers. Its tensors, each F32, F16 or BF16, are either

    MODULE.a          [rank, inputs]
    MODULE.b          [outputs, rank]    the module's weight W becomes W + scale * b @ a
    MODULE.magnitude  [outputs]          optional; DoRA: each row of that gets this norm
    MODULE.gain       [outputs]          optional, instead; each row is multiplied by this

or, for the embedding and the head only,

    MODULE.weight     [vocabulary, hidden]    replaces W

The embedding's inputs are the vocabulary. "base_digests" is optional: the SHA-256 of the
W that the adapter was saved beside, cast to each of the three dtypes.

Version 2 adds modules such as "model.layers.0.mlp.experts.up_proj", which stand for that projection
of all a layer's experts. They have only `a` [experts, rank, inputs] and `b` [experts, outputs,
rank].

Version 3 adds the adapter's own chat templates, and the special tokens that they read:

    {"version": 3, "modules": {...},
     "chat_templates": {"default": JINJA, ...}, "special_tokens": {"eos_token": TEXT, ...}}

A file states the lowest version that can hold it, so a newer format changes no adapter's digest.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

PLAIN_VERSION, EXPERTS_VERSION, CHAT_VERSION = 1, 2, 3
METADATA_KEY = "octavo_adapter"
LENGTH_BYTES = 8


class AdapterFormatError(Exception):
    """The file is damaged, or of a version that this release does not know."""


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: tuple[int, ...]
    start: int  # in bytes, from the start of the file
    end: int


@dataclass(frozen=True)
class StoredModule:
    scale: float
    base_digests: dict[str, str]
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # by the name's last part

    @property
    def rank(self) -> int:
        """A whole weight is applied as a change of full rank."""
        if "weight" in self.tensors:
            return self.tensors["weight"].shape[1]
        shape = self.tensors["a"].shape
        return shape[1] if len(shape) == 3 else shape[0]

    @property
    def has_gain(self) -> bool:
        return "magnitude" in self.tensors or "gain" in self.tensors


@dataclass(frozen=True)
class ChatFormat:
    """An adapter's own chat templates by name, and the special tokens that they read."""

    templates: dict[str, str] = field(default_factory=dict)
    special_tokens: dict[str, str] = field(default_factory=dict)


def header_size(start: bytes | memoryview) -> int:
    """Returns the size of a file's whole header, given at least its first LENGTH_BYTES bytes."""
    return LENGTH_BYTES + int.from_bytes(start[:LENGTH_BYTES], "little")


def read_modules(start: bytes | memoryview) -> dict[str, StoredModule]:
    size = header_size(start)
    with _parsed_header(start) as (manifest, entries):
        modules = {
            name: StoredModule(entry.get("scale", 1.0), entry.get("base_digests", {}))
            for name, entry in manifest["modules"].items()
        }
        for key, entry in entries.items():
            name, _, part = key.rpartition(".")
            first, last = entry["data_offsets"]
            modules[name].tensors[part] = StoredTensor(
                entry["dtype"], tuple(entry["shape"]), size + first, size + last
            )
    return modules


def read_stored_chat_format(start: bytes | memoryview) -> ChatFormat:
    with _parsed_header(start) as (manifest, _):
        # Most adapters carry a copy of the same template, and interning keeps only one in memory.
        templates = manifest.get("chat_templates", {})
        return ChatFormat(
            {name: sys.intern(source) for name, source in templates.items()},
            manifest.get("special_tokens", {}),
        )


@contextmanager
def _parsed_header(start: bytes | memoryview) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yields the manifest and the tensors' entries. A missing field is reported as damage."""
    try:
        entries = json.loads(bytes(start[LENGTH_BYTES : header_size(start)]))
        manifest = json.loads(entries.pop("__metadata__")[METADATA_KEY])
        if manifest["version"] not in (PLAIN_VERSION, EXPERTS_VERSION, CHAT_VERSION):
            raise AdapterFormatError(
                f"the adapter has format version {manifest['version']}, "
                f"and this release reads up to {CHAT_VERSION}"
            )
        yield manifest, entries
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise AdapterFormatError(f"the stored adapter is damaged: {error!r}") from None
