"""Which files make up an adapter, in an upload or in a folder."""

import hashlib
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from octavo_api.v1.worker_pb2 import AdapterCapacity
from scheduler_service.peft.formats import peft_config, peft_import, trtllm_import
from scheduler_service.peft.formats.stored_file import StoredFile
from scheduler_service.peft.refusals import refuse

PICKLE_FILE = "adapter_model.bin"
_PEFT = (peft_config.CONFIG_FILE, peft_import.WEIGHTS_FILE)
_PICKLED_PEFT = (peft_config.CONFIG_FILE, PICKLE_FILE)
_TRTLLM = (trtllm_import.CONFIG_FILE, trtllm_import.WEIGHTS_FILE)
_IMPORTERS = {_PEFT: peft_import.import_peft, _TRTLLM: trtllm_import.import_trtllm}
_EXPECTED = f"an adapter is {' and '.join(_PEFT)}, or {' and '.join(_TRTLLM)}"
_UNPICKLE_TIMEOUT_S = 600
# Raise this when an importer's output changes, so that folders are converted again.
_IMPORTER_VERSION = 1


def check_file_name(name: str) -> None:
    """Only known names pass, so none can lead out of the upload's folder."""
    if name.endswith(".bin"):
        raise refuse(
            name,
            "pickles are not accepted. Convert it to safetensors, as `octavo adapter add` does",
        )
    if name not in (*_PEFT, *_TRTLLM):
        raise refuse(repr(name), f"is not a known file; {_EXPECTED}")


@contextmanager
def converted(files: Mapping[str, Path], capacity: AdapterCapacity) -> Iterator[StoredFile]:
    for names, importer in _IMPORTERS.items():
        if files.keys() == set(names):
            with files[names[0]].open("rb") as config, files[names[1]].open("rb") as weights:
                yield StoredFile(importer(config, weights, capacity))
            return
    raise refuse("files", f"got {', '.join(sorted(files)) or 'none'}, but {_EXPECTED}")


def find_files(folder: Path) -> dict[str, Path]:
    for names in (_PEFT, _PICKLED_PEFT, _TRTLLM):
        files = {name: folder / name for name in names}
        if all(path.is_file() for path in files.values()):
            for path in files.values():
                # Found out later, a lack of permission would be blamed on the store's disk.
                path.open("rb").close()
            return files
    raise refuse(folder.name, f"files are missing; {_EXPECTED}")


def fingerprint(files: Mapping[str, Path], capacity: AdapterCapacity) -> str:
    """Changes whenever converting the files might give another result."""
    digest = hashlib.sha256(str(_IMPORTER_VERSION).encode())
    for name, path in sorted(files.items()):
        status = path.stat()
        # Copying tools restore the modification time, but they cannot set the change time.
        digest.update(repr((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    for module in capacity.modules:
        digest.update(module.SerializeToString(deterministic=True))
    return digest.hexdigest()


def unpickle(source: Path, target: Path) -> None:
    """In another process, as the scheduler neither imports torch nor unpickles."""
    command = [sys.executable, "-P", "-m", "octavo.torch_pickle", str(source), str(target)]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_UNPICKLE_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise refuse(source.name, f"was not converted in {_UNPICKLE_TIMEOUT_S} s") from None
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise refuse(source.name, f"cannot be converted: {reason or result.returncode}")
