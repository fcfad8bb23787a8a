"""Finds a model's own adapter store under the folder that all models share by default."""

import hashlib
import logging
import re
from contextlib import suppress
from pathlib import Path

import grpc

from octavo_api.adapter_format import AdapterFormatError, read_modules
from octavo_api.errors import OctavoError
from scheduler_service.peft.formats.fit import count_pages, read_stored
from scheduler_service.peft.store.base_model import BaseModel, ModelRecord
from scheduler_service.peft.store.folder import StoreFolder

STORE_FOLDER = "adapters"
_MAX_LABEL_CHARS = 64

logger = logging.getLogger(__name__)


def model_folder(state_home: Path, model: BaseModel) -> Path:
    """Returns the state folder that a model of this name is given if it has none yet."""
    label = re.sub(r"[^\w.-]+", "-", model.name, flags=re.ASCII)[-_MAX_LABEL_CHARS:].strip("-.")
    suffix = hashlib.sha256(model.name.encode()).hexdigest()[:12]
    return state_home / "models" / f"{label}-{suffix}"


def find_store(state_home: Path, model: BaseModel) -> Path:
    """Returns the store that the model has used before, or else the place for a new one."""
    own = model_folder(state_home, model) / STORE_FOLDER
    if own.exists():
        return own
    # Servers that did not yet keep models apart all used this store.
    shared = StoreFolder(state_home / STORE_FOLDER)
    records = {shared.root: shared.read_model()}
    for root in sorted(state_home.glob(f"models/*/{STORE_FOLDER}")):
        # Damage to another model's store must not stop this one.
        with suppress(OctavoError, OSError):
            records[root] = StoreFolder(root).read_model()
    for matches in (ModelRecord.has_name, ModelRecord.has_digest):
        for root, record in records.items():
            if matches(record, model):
                return root
    if not _has_adapter_for(shared, model):
        return own
    if records[shared.root].admits(model):
        return shared.root
    logger.warning(
        "the adapters in %s fit this model, but belong to another. If it is a revision or a "
        "quantisation of that model, give --adapter-base %s",
        shared.root,
        records[shared.root].models[0].names[0],
    )
    return own


def _has_adapter_for(store: StoreFolder, model: BaseModel) -> bool:
    store.check_version()
    for record in store.read_names():
        try:
            if record.current:
                header, _ = read_stored(store.version_path(record.current.digest))
                count_pages(read_modules(header), model.capacity)
            if record.current or record.is_damaged:
                return True
        except OctavoError as error:
            # An adapter that is only too large for today's caches is still this model's.
            if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
                return True
        except (AdapterFormatError, OSError):
            continue
    return False
