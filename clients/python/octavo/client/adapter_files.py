"""Finds an adapter's files on this machine or the hub, and cuts them up for upload."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from octavo.torch_pickle import convert
from octavo_api.errors import OctavoError
from octavo_api.v1 import adapter_pb2

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
_PEFT_PICKLE = "adapter_model.bin"
_TRTLLM_FILES = ("model.lora_config.npy", "model.lora_weights.npy")
_CHUNK_BYTES = 1 << 20

# A file's name, and its next bytes.
Piece = tuple[str, bytes]
# A folder, a hub id, or the pieces themselves.
AdapterSource = str | os.PathLike[str] | Iterable[Piece]


@contextmanager
def open_adapter(source: AdapterSource) -> Iterator[Iterable[Piece]]:
    if not isinstance(source, str | os.PathLike):
        yield source
        return
    folder = _find_folder(os.fspath(source))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            paths = _choose_files(folder, Path(scratch))
            for path in paths:
                path.open("rb").close()
        except (OSError, ValueError) as error:
            raise OctavoError.invalid("files", str(error)) from None
        yield _read(paths)


def upload_messages(
    name: str, pieces: Iterable[Piece], tenants: Iterable[str] = ()
) -> Iterator[adapter_pb2.AddAdapterRequest]:
    """Of about 1 MiB each, whatever the sizes of the pieces."""
    if isinstance(tenants, str):
        # Each of its letters would become an owner.
        raise OctavoError.invalid("tenants", f"must be a list of names, such as [{tenants!r}]")
    yield adapter_pb2.AddAdapterRequest(name=name, tenants=tenants)
    for file_name, own_pieces in groupby(pieces, key=itemgetter(0)):
        for chunk in _rechunked(data for _, data in own_pieces):
            file = adapter_pb2.AdapterFile(name=file_name, data=chunk)
            yield adapter_pb2.AddAdapterRequest(files=[file])


def _rechunked(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Small parts are joined, because the server pays a thread switch and a write for each."""
    pending = bytearray()
    for part in parts:
        for start in range(0, len(part), _CHUNK_BYTES):
            pending += part[start : start + _CHUNK_BYTES]
            if len(pending) >= _CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending)


def _find_folder(source: str) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or source.startswith(("/", ".", "~")):
        raise OctavoError.invalid("files", f"{source} is not a folder")
    # Imported late: it slows the start of every command.
    from huggingface_hub import snapshot_download

    try:
        folder = Path(
            snapshot_download(source, allow_patterns=[PEFT_CONFIG, PEFT_WEIGHTS, *_TRTLLM_FILES])
        )
        if (folder / PEFT_CONFIG).exists() and not (folder / PEFT_WEIGHTS).exists():
            snapshot_download(source, revision=folder.name, allow_patterns=[_PEFT_PICKLE])
    except Exception as error:  # The hub's client raises the errors of several libraries.
        problem = f"{source} is not a folder, and cannot be fetched from the hub: {error}"
        raise OctavoError.invalid("files", problem) from None
    return folder


def _choose_files(folder: Path, scratch: Path) -> list[Path]:
    if not (folder / PEFT_CONFIG).exists():
        if not any((folder / name).exists() for name in _TRTLLM_FILES):
            raise ValueError(f"{folder} has neither {PEFT_CONFIG} nor {_TRTLLM_FILES[0]}")
        return [folder / name for name in _TRTLLM_FILES]
    if (folder / _PEFT_PICKLE).exists() and not (folder / PEFT_WEIGHTS).exists():
        # Converted here, so that the server is sent only tensors.
        convert(folder / _PEFT_PICKLE, scratch / PEFT_WEIGHTS)
        return [folder / PEFT_CONFIG, scratch / PEFT_WEIGHTS]
    return [folder / PEFT_CONFIG, folder / PEFT_WEIGHTS]


def _read(paths: list[Path]) -> Iterator[Piece]:
    for path in paths:
        with path.open("rb") as file:
            yield path.name, file.read(_CHUNK_BYTES)
            for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
                yield path.name, chunk
