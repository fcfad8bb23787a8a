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

Version 4 adds these tensors, with which a module needs no `a` and `b`:

    MODULE.bias         [outputs]      replaces the module's bias
    MODULE.b_bias       [outputs]      scale times this is added to the output
    MODULE.norm_weight  [outputs]      replaces a norm's weight
    MODULE.rows         [ids, hidden]  replaces the rows of W that the module's "token_ids" lists

An embedding or head that was resized has "vocab_size", which its tensors' shapes follow. Its
"base_digests" then cover only the rows that the model has too. The manifest also gets "generation",
which has the fields of `GenerationSettings`.

Version 5 adds a classification head. Each of its layers is a module with "is_classifier", and has
any of `weight` and `bias`, which replace the model's own, and `a` with `b`. The head's last layer
also has "num_labels".

A file states the lowest version that can hold it, so a newer format changes no adapter's digest.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PLAIN_VERSION, EXPERTS_VERSION, CHAT_VERSION, TRAINER_VERSION = 1, 2, 3, 4
CLASSIFIER_VERSION = 5
# The tensors that only version 4 has.
TRAINER_PARTS = frozenset({"bias", "b_bias", "norm_weight", "rows"})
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
    token_ids: tuple[int, ...] = ()
    vocab_size: int = 0  # 0 stands for the model's own
    is_classifier: bool = False
    num_labels: int = 0

    @property
    def lora_rank(self) -> int:
        shape = self.tensors["a"].shape if "a" in self.tensors else (0,)
        return shape[1] if len(shape) == 3 else shape[0]

    @property
    def rank(self) -> int:
        """A whole weight is applied as a change of full rank, and a row as one of rank 1."""
        if "weight" in self.tensors and not self.is_classifier:
            return self.tensors["weight"].shape[1]
        return self.lora_rank + len(self.token_ids)

    @property
    def has_gain(self) -> bool:
        """Whether the module needs a gain and an offset for each output."""
        return bool(self.vocab_size or self.tensors.keys() - {"a", "b", "weight", "rows"})


class AddedToken(NamedTuple):
    """A token that the model's tokenizer lacks. The fields are those of tokenizer.json."""

    id: int
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    single_word: bool = False


@dataclass(frozen=True)
class GenerationSettings:
    """What an adapter changes about its requests, apart from weights and chat templates."""

    # If there are any, the adapter applies only from their last occurrence in the prompt.
    invocation_tokens: tuple[int, ...] = ()
    end_token_ids: tuple[int, ...] = ()  # besides the model's
    added_tokens: tuple[AddedToken, ...] = ()  # in order of id
    sampling_defaults: dict[str, float] = field(default_factory=dict)


# Most adapters have none, and share this one object.
_NO_SETTINGS = GenerationSettings()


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
            name: StoredModule(
                entry.get("scale", 1.0),
                entry.get("base_digests", {}),
                token_ids=tuple(entry.get("token_ids", ())),
                vocab_size=entry.get("vocab_size", 0),
                is_classifier=entry.get("is_classifier", False),
                num_labels=entry.get("num_labels", 0),
            )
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


def read_generation_settings(start: bytes | memoryview) -> GenerationSettings:
    with _parsed_header(start) as (manifest, _):
        if not (fields := manifest.get("generation")):
            return _NO_SETTINGS
        return GenerationSettings(
            tuple(fields.get("invocation_tokens", ())),
            tuple(fields.get("end_token_ids", ())),
            tuple(AddedToken(*token) for token in fields.get("added_tokens", ())),
            fields.get("sampling_defaults", {}),
        )


@contextmanager
def _parsed_header(start: bytes | memoryview) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yields the manifest and the tensors' entries. A missing field is reported as damage."""
    try:
        entries = json.loads(bytes(start[LENGTH_BYTES : header_size(start)]))
        manifest = json.loads(entries.pop("__metadata__")[METADATA_KEY])
        if manifest["version"] not in range(PLAIN_VERSION, CLASSIFIER_VERSION + 1):
            raise AdapterFormatError(
                f"the adapter has format version {manifest['version']}, "
                f"and this release reads up to {CLASSIFIER_VERSION}"
            )
        yield manifest, entries
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise AdapterFormatError(f"the stored adapter is damaged: {error!r}") from None
