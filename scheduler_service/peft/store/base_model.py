"""Identifies the base model that a store's adapters were made for.

Shapes cannot tell a model from its fine-tunes, and a digest of the weights changes with every
revision. So two models count as the same if either their names or their digests are equal.

A path says less than a hub id, because containers mount any model at the same one. When a folder
holds new weights, only the operator knows whether they are a revision or another model.
"""

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, replace

from octavo_api.v1.worker_pb2 import AdapterCapacity, GetInfoResponse

_FORMAT_VERSION = 1
_MAX_REMEMBERED = 32
_HUB_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/[^/]+$")
_QUANTIZATION = r"awq|gptq|bnb|quantized|(?:nv|mx)?fp[48]|int[48]|w\d+a\d+|[48]-?bit"
_QUANTIZATION_SUFFIX = re.compile(
    rf"[-_.](?:{_QUANTIZATION})(?:[-_.](?:{_QUANTIZATION}|dynamic|static|block|g\d+))*$", re.I
)


@dataclass(frozen=True)
class BaseModel:
    name: str  # This leaves out the revision and the quantisation.
    digest: str
    capacity: AdapterCapacity
    folder: str = ""  # This is empty for a hub id.
    weights_digest: str = ""
    is_named_by_operator: bool = False

    @classmethod
    def of(cls, info: GetInfoResponse, adapter_base: str | None = None) -> "BaseModel":
        name = canonical_name(adapter_base or info.model_folder or info.model)
        # With random weights, a model and its fine-tunes can have the same digest.
        digest = f"random {name}" if info.has_random_weights else info.model_digest.hex()
        folder = "" if info.has_random_weights else info.model_folder
        return cls(
            name, digest, info.adapters, folder, info.weights_digest.hex(), bool(adapter_base)
        )

    @property
    def shapes(self) -> str:
        """A hash that is equal for models on which the same adapters would load."""
        layers = (
            m for m in self.capacity.modules if not (m.is_embedding or m.is_head or m.is_norm)
        )
        shapes = sorted((m.name, m.num_inputs, m.num_outputs, m.num_experts) for m in layers)
        return hashlib.sha256(repr(shapes).encode()).hexdigest()


@dataclass(frozen=True)
class KnownModel:
    """Every name and digest under which one model has used a store, oldest first."""

    names: list[str]
    digests: list[str]
    shapes: str
    # The digests of the weights that each of the model's folders has held.
    folders: dict[str, list[str]]

    def including(self, model: BaseModel) -> "KnownModel":
        folders = dict(self.folders)
        if model.folder:
            folders[model.folder] = _add(folders.get(model.folder, []), model.weights_digest)
        names, digests = _add(self.names, model.name), _add(self.digests, model.digest)
        return KnownModel(names, digests, self.shapes, folders)


@dataclass(frozen=True)
class ModelRecord:
    """The contents of a store's MODEL file."""

    models: tuple[KnownModel, ...] = ()
    # A store that had adapters before it had this file may hold those of several models. It stays
    # open to one model of each shape, so that each finds its own and none can run another's.
    is_mixed: bool = False

    def has_name(self, model: BaseModel) -> bool:
        return any(model.name in known.names for known in self.models)

    def has_digest(self, model: BaseModel) -> bool:
        return any(model.digest in known.digests for known in self.models)

    def had_other_weights_in_folder(self, model: BaseModel) -> bool:
        """Returns whether only its path suggests that the model is one of these."""
        if model.is_named_by_operator or self.has_digest(model):
            return False
        held = [digest for known in self.models for digest in known.folders.get(model.folder, ())]
        return bool(held) and model.weights_digest not in held

    def admits(self, model: BaseModel) -> bool:
        if self.had_other_weights_in_folder(model):
            return False
        if not self.models or self.has_name(model) or self.has_digest(model):
            return True
        return self.is_mixed and model.shapes not in (known.shapes for known in self.models)

    def including(self, model: BaseModel) -> "ModelRecord":
        """Adds a model that the record admits, or that model's new name or digest."""
        models = list(self.models)
        for index, known in enumerate(models):
            if model.name in known.names or model.digest in known.digests:
                models[index] = known.including(model)
                break
        else:
            models.append(KnownModel([], [], model.shapes, {}).including(model))
        return replace(self, models=tuple(models))

    def encode(self) -> bytes:
        return json.dumps({"version": _FORMAT_VERSION, **asdict(self)}, indent=2).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes) -> "ModelRecord":
        """Raises ValueError for a record that is damaged or of another version."""
        try:
            fields = json.loads(data)
            if fields["version"] != _FORMAT_VERSION:
                raise ValueError(f"it has version {fields['version']}, not {_FORMAT_VERSION}")
            return cls(tuple(KnownModel(**known) for known in fields["models"]), fields["is_mixed"])
        except (KeyError, TypeError) as error:
            raise ValueError(repr(error)) from None


def canonical_name(model: str) -> str:
    """Returns a hub id in lower case or a folder's absolute path, less a suffix such as -AWQ."""
    path = os.path.abspath(os.path.expanduser(model))
    if snapshot := _HUB_SNAPSHOT.search(path):
        name = snapshot[1].replace("--", "/").lower()
    elif model.startswith(("/", "~", ".")) or os.path.isdir(path):
        name = path
    else:
        name = model.lower()
    return _QUANTIZATION_SUFFIX.sub("", name)


def _add(known: list[str], new: str) -> list[str]:
    return known if new in known else [*known, new][-_MAX_REMEMBERED:]
