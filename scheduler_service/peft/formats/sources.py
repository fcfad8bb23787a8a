"""Checks which files an adapter may have, and converts them with the importer of their format."""

import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from octavo_api.adapter_folder import (
    EXPECTED_FILES,
    MLX_PROBLEM,
    MLX_WEIGHTS,
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    TOKENIZER,
    TRTLLM_CONFIG,
    TRTLLM_WEIGHTS,
)
from octavo_api.settings.text_files import MAX_TEXT_FILE_BYTES
from octavo_api.v1.worker_pb2 import AdapterCapacity
from scheduler_service.peft.formats.chat_templates import (
    MAX_TEMPLATES,
    is_side_file,
    read_chat_format,
)
from scheduler_service.peft.formats.generation import (
    MAX_TOKENIZER_BYTES,
    BaseVocabulary,
    read_generation,
)
from scheduler_service.peft.formats.peft_config import MAX_CONFIG_BYTES
from scheduler_service.peft.formats.peft_import import import_peft
from scheduler_service.peft.formats.stored_file import StoredFile
from scheduler_service.peft.formats.trtllm_import import import_trtllm
from scheduler_service.peft.refusals import refuse

# Raise this when an importer's output changes, so that --adapter-dir is converted again.
IMPORTER_VERSION = 2
_IMPORTERS = {
    (PEFT_CONFIG, PEFT_WEIGHTS): import_peft,
    (TRTLLM_CONFIG, TRTLLM_WEIGHTS): import_trtllm,
}
_MAX_BYTES = {PEFT_CONFIG: MAX_CONFIG_BYTES, TOKENIZER: MAX_TOKENIZER_BYTES}
_MAX_FILES = 2 * MAX_TEMPLATES
_UNPICKLE_TIMEOUT_SECONDS = 600


def check_upload(name: str, num_bytes: int, num_files: int) -> None:
    """Refuses an upload as soon as it has an unknown file, too large a one, or too many."""
    if name.endswith(".bin"):
        raise refuse(
            name,
            "pickles are not accepted. Convert it to safetensors, as `octavo adapter add` does",
        )
    if name in MLX_WEIGHTS:
        raise refuse(name, MLX_PROBLEM)
    if not (is_side_file(name) or any(name in names for names in _IMPORTERS)):
        raise refuse(repr(name), f"is not a known file; {EXPECTED_FILES}")
    limit = _MAX_BYTES.get(name, MAX_TEXT_FILE_BYTES)
    if name.endswith((".json", ".jinja")) and num_bytes > limit:
        raise refuse(name, f"is over the limit of {limit} bytes")
    if num_files > _MAX_FILES:
        raise refuse("files", f"there are more than {_MAX_FILES}")


@contextmanager
def converted(
    files: Mapping[str, Path], capacity: AdapterCapacity, base: BaseVocabulary
) -> Iterator[StoredFile]:
    """The result reads its tensors from the source files, so it is valid only in the block."""
    given = {name for name in files if not is_side_file(name)}
    for names, importer in _IMPORTERS.items():
        if given == set(names):
            with files[names[0]].open("rb") as config, files[names[1]].open("rb") as weights:
                imported = importer(config, weights, capacity)
                chat = read_chat_format(files)
                generation = read_generation(files, imported, capacity, base)
                yield StoredFile(imported.modules, chat, generation)
            return
    raise refuse("files", f"got {', '.join(sorted(given)) or 'none'}, but {EXPECTED_FILES}")


def unpickle(source: Path, target: Path) -> None:
    """Converts a .bin in a subprocess, because the scheduler never imports torch or unpickles."""
    command = [sys.executable, "-P", "-m", "octavo.io.torch_pickle", str(source), str(target)]
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_UNPICKLE_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise refuse(source.name, f"was not converted in {_UNPICKLE_TIMEOUT_SECONDS} s") from None
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise refuse(source.name, f"cannot be converted: {reason or result.returncode}")
