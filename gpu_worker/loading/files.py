"""Finds a model's files, in a folder or on the hub."""

import hashlib
import json
import logging
import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from octavo_api.runtime.process import StartupError
from octavo_api.runtime.resources import usable_cores

# These are in the order that transformers prefers them. An index lists the shards.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_CONFIG_FILES = ("config.json", "generation_config.json", "hf_quant_config.json", "modules.json")
_TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "tokenizer.*.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
# These are read along with a tokenizer, but do not mean that the model has one. transformers
# takes the tokenizer's class from config.json where nothing else names it.
_TOKENIZER_COMPANIONS = (
    "additional_chat_templates/*.jinja",
    "config.json",
    "processor_config.json",
)
_LFS_POINTER = b"version https://git-lfs"
_DIGEST_CHUNK_BYTES = 64 << 20

logger = logging.getLogger(__name__)


class ModelFiles:
    """Fetches the small files at once and the weights on demand, so a bad config fails early."""

    def __init__(self, model: str, revision: str | None) -> None:
        self._repo: str | None = None
        self.folder = Path(model).expanduser()
        if not self.folder.is_dir():
            if model.startswith(("/", ".", "~")) or self.folder.exists():
                raise StartupError(f"{model} is not a folder")
            self._repo = model
            small = [*_CONFIG_FILES, _WEIGHT_FILES[1], *_TOKENIZER_FILES, *_TOKENIZER_COMPANIONS]
            self.folder = _download(model, revision, small)
        elif revision is not None:
            raise StartupError(f"--revision is for models on the hub, and {model} is a folder")

    def read_json(self, name: str, *, is_required: bool = True) -> dict[str, Any]:
        content = self._parse(name, is_required, {})
        if not isinstance(content, dict):
            raise StartupError(f"{self.folder / name} does not hold a JSON object")
        return content

    def read_json_list(self, name: str) -> list[dict[str, Any]]:
        """Returns the file's list of objects, or an empty list if there is no such file."""
        content = self._parse(name, False, [])
        if not (isinstance(content, list) and all(isinstance(it, dict) for it in content)):
            raise StartupError(f"{self.folder / name} does not hold a list of JSON objects")
        return content

    def _parse(self, name: str, is_required: bool, default: object) -> Any:
        path = self.folder / name
        if self._repo and name not in _CONFIG_FILES:
            self.first_of([name])
        if not is_required and not path.exists():
            return default
        _require_content(path)
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {path}: {error}") from None

    def tokenizer_paths(self) -> list[Path]:
        """Returns the files that the tokenizer and its chat templates load from, if it has any."""
        paths = self._matching(_TOKENIZER_FILES)
        if paths:
            paths += self._matching(_TOKENIZER_COMPANIONS)
        for path in paths:
            _require_content(path)
        return paths

    def _matching(self, patterns: Sequence[str]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.folder.glob(pattern))]

    def first_of(self, names: Sequence[str]) -> Path | None:
        """Returns the first of these files that the model has, downloading it if necessary."""
        for name in names:
            if self._repo and not (self.folder / name).exists():
                with suppress(StartupError):
                    _download(self._repo, self.folder.name, [name])
            if (self.folder / name).exists():
                _require_content(self.folder / name)
                return self.folder / name
        return None

    def weight_paths(self) -> list[Path]:
        for single, index in (_WEIGHT_FILES[:2], _WEIGHT_FILES[2:]):
            if not (self.folder / single).exists() and self.first_of([index]):
                return self._fetch_weights(self._shard_names(index))
            if paths := self._fetch_weights([single], is_required=False):
                return paths
        raise StartupError(f"{self._repo or self.folder} has none of {', '.join(_WEIGHT_FILES)}")

    def _shard_names(self, index: str) -> list[str]:
        weight_map = self.read_json(index).get("weight_map")
        shards = list(weight_map.values()) if isinstance(weight_map, dict) else []
        if not shards or not all(isinstance(shard, str) for shard in shards):
            raise StartupError(f"{self.folder / index} has no weight_map of file names")
        return sorted(set(shards))

    def _fetch_weights(self, names: list[str], is_required: bool = True) -> list[Path]:
        paths = [self.folder / name for name in names]
        if self._repo and not all(path.exists() for path in paths):
            logger.info("downloading %s of %s", ", ".join(names[:3]), self._repo)
            # A snapshot's folder is named after its commit, so a moving branch cannot mix files.
            _download(self._repo, self.folder.name, names)
        if not (is_required or paths[0].exists()):
            return []
        for path in paths:
            _require_content(path)
        return paths


def _require_content(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    if start == _LFS_POINTER:
        raise StartupError(f"{path} is a Git LFS pointer; `git lfs pull` fetches the file")


def content_digest(paths: list[Path]) -> bytes:
    """Returns a digest of every byte of the files, which are hashed in chunks on all cores."""
    digest = hashlib.sha256()
    with ThreadPoolExecutor(usable_cores()) as pool:
        for path in paths:
            with path.open("rb") as file:
                view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            starts = range(0, len(view), _DIGEST_CHUNK_BYTES)
            for part in pool.map(hashlib.sha256, (view[i:][:_DIGEST_CHUNK_BYTES] for i in starts)):
                digest.update(part.digest())
    return digest.digest()


def _download(repo: str, revision: str | None, names: list[str]) -> Path:
    # This import is slow, and a model in a local folder does not need it.
    from huggingface_hub import constants, snapshot_download

    is_offline = constants.HF_HUB_OFFLINE
    try:
        return Path(
            snapshot_download(
                repo, revision=revision, allow_patterns=names, local_files_only=is_offline
            )
        )
    except Exception as error:  # The hub's client raises the errors of several libraries.
        # transformers caches only the files that it needs, and offline those must do for us too.
        if (cached := getattr(error, "snapshot_path", None)) and "config.json" in names:
            logger.warning("going on with the cached files of %s: %s", repo, error)
            return Path(cached)
        if is_offline:
            raise StartupError(
                f"{repo} is not a folder, HF_HUB_OFFLINE is set, and {constants.HF_HUB_CACHE} "
                f"lacks it, or its weights, at revision {revision or 'main'}"
            ) from None
        raise StartupError(
            f"{repo} is not a folder, and cannot be fetched from the hub: {error}\n"
            "A gated or private model needs HF_TOKEN."
        ) from None
