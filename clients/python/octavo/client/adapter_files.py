"""Finds an adapter's files on this machine or the hub, and splits them into upload messages."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from octavo.io.torch_pickle import convert
from octavo_api.adapter_folder import (
    PEFT_CONFIG,
    PEFT_PICKLE,
    PEFT_WEIGHTS,
    SIDE_FILE_PATTERNS,
    TRTLLM_CONFIG,
    TRTLLM_WEIGHTS,
    find_files,
    read_owners,
)
from octavo_api.errors import OctavoError
from octavo_api.v1 import adapter_pb2

# The configs in subfolders are fetched so that a repository of checkpoints can be recognised.
_HUB_PATTERNS = (
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    TRTLLM_CONFIG,
    TRTLLM_WEIGHTS,
    *SIDE_FILE_PATTERNS,
    f"*/{PEFT_CONFIG}",
)
_CHUNK_BYTES = 1 << 20

# A chunk is a file's name and its next bytes.
FileChunk = tuple[str, bytes]
# An adapter is given as a folder, a hub id, or the chunks of its files.
AdapterSource = str | os.PathLike[str] | Iterable[FileChunk]


@contextmanager
def open_upload(
    name: str,
    source: AdapterSource,
    tenants: Iterable[str] = (),
    public: bool = False,
    sender: str | None = None,
    canary_percent: float | None = None,
) -> Iterator[Iterator[adapter_pb2.AddAdapterRequest]]:
    """Yields the messages of an upload. Owners that are given override those of a folder."""
    if isinstance(tenants, str):
        # A string is iterable too, and each of its letters would become an owner.
        raise OctavoError.invalid("tenants", f"must be a list of names, such as [{tenants!r}]")
    first = adapter_pb2.AddAdapterRequest(
        name=name, tenants=tenants, is_public=public, sender=sender, canary_percent=canary_percent
    )
    if not isinstance(source, str | os.PathLike):
        yield _messages(first, source)
        return
    with open_folder(os.fspath(source), bool(first.tenants or public)) as (files, stated):
        if stated is not None:
            first.tenants.extend(stated)
            first.is_public = not stated
        yield _messages(first, _read(files))


@contextmanager
def open_folder(
    source: str, has_owners: bool
) -> Iterator[tuple[dict[str, Path], tuple[str, ...] | None]]:
    """Yields the files to upload and, unless the caller has others, the owners that are stated."""
    folder = _local_folder(source)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            # A repository on the hub has no say in who may use it here.
            stated = read_owners(folder) if folder and not has_owners else None
            files = _files_to_send(folder or _download(source), Path(scratch))
        except (OSError, ValueError) as error:
            raise OctavoError.invalid("files", str(error)) from None
        yield files, stated


def _messages(
    first: adapter_pb2.AddAdapterRequest, chunks: Iterable[FileChunk]
) -> Iterator[adapter_pb2.AddAdapterRequest]:
    """Yields `first`, and then the files in messages of about 1 MiB each."""
    yield first
    for file_name, own_chunks in groupby(chunks, key=itemgetter(0)):
        for chunk in _rechunked(data for _, data in own_chunks):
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


def _local_folder(source: str) -> Path | None:
    """Returns None if the source may be a hub id."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or source.startswith(("/", ".", "~")):
        raise OctavoError.invalid("files", f"{source} is not a folder")
    return None


def _download(source: str) -> Path:
    try:
        # This import is slow, and the client distribution works without the package.
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(source, allow_patterns=list(_HUB_PATTERNS)))
        if (folder / PEFT_CONFIG).exists() and not (folder / PEFT_WEIGHTS).exists():
            snapshot_download(source, revision=folder.name, allow_patterns=[PEFT_PICKLE])
    except Exception as error:  # The hub's client raises the errors of several libraries.
        problem = f"{source} is not a folder, and cannot be fetched from the hub: {error}"
        raise OctavoError.invalid("files", problem) from None
    return folder


def _files_to_send(folder: Path, scratch: Path) -> dict[str, Path]:
    files = find_files(folder)
    if pickled := files.pop(PEFT_PICKLE, None):
        # The pickle is converted here, so that the server is sent only tensors.
        files[PEFT_WEIGHTS] = scratch / PEFT_WEIGHTS
        convert(pickled, files[PEFT_WEIGHTS])
    return files


def _read(files: dict[str, Path]) -> Iterator[FileChunk]:
    for name, path in files.items():
        with path.open("rb") as file:
            yield name, file.read(_CHUNK_BYTES)
            for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
                yield name, chunk
