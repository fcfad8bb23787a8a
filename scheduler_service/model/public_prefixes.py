"""Prompt prefixes that the operator has declared public, so that tenants share their KV cache."""

import asyncio
import json
import logging
from array import array
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from google.protobuf.json_format import ParseDict, ParseError

from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from octavo_api.settings.text_files import read_text
from octavo_api.v1 import request_pb2 as pb
from scheduler_service.model.tokenizer import Tokenizer

_POLL_SECONDS = 1.0
# A folder's other files, such as an editor's backups, must not keep an old prefix public.
_SUFFIXES = (".json", ".md", ".txt")

_TokenIds = np.ndarray[tuple[int], np.dtype[np.int32]]

logger = logging.getLogger(__name__)


class PublicPrefixes:
    """At start-up, a file that cannot be used raises StartupError. Later it stops being public."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = [Path(path).expanduser() for path in paths]
        self._versions = self._find_files()
        self._prompts = {path: _read(path) for path in self._versions}
        self._token_ids: dict[Path, _TokenIds] = {}
        self._tokenizer: Tokenizer | None = None
        self._is_tokenized = False

    def tokenize(self, tokenizer: Tokenizer | None) -> None:
        self._token_ids = {
            path: _encode(path, prompt, tokenizer) for path, prompt in self._prompts.items()
        }
        self._tokenizer, self._is_tokenized = tokenizer, True

    async def follow(self) -> None:
        while self._paths:
            await asyncio.sleep(_POLL_SECONDS)
            if self._is_tokenized:
                await asyncio.to_thread(self.reload)

    def reload(self) -> None:
        """Reads the files that changed. No block is evicted, since its hash has its audience."""
        if (versions := self._find_files()) == self._versions:
            return
        token_ids = {}
        for path, version in versions.items():
            if version != self._versions.get(path):
                try:
                    token_ids[path] = _encode(path, _read(path), self._tokenizer)
                except StartupError as error:
                    logger.error("%s; nothing of it is public until it changes", error)
            elif path in self._token_ids:
                token_ids[path] = self._token_ids[path]
        self._versions, self._token_ids = versions, token_ids
        logger.info("reloaded the public prefixes, of which there are now %d", len(token_ids))

    def num_public_tokens(self, token_ids: "array[int]") -> int:
        """Returns the length of the longest start that the prompt shares with a public prefix."""
        most = 0
        for public in self._token_ids.values():
            own = np.frombuffer(token_ids, np.int32)[: len(public)]
            differences = np.flatnonzero(own != public[: len(own)])
            most = max(most, int(differences[0]) if len(differences) else len(own))
        return most

    def _find_files(self) -> dict[Path, tuple[int, ...]]:
        """Returns each file with numbers that change when it is edited, replaced or removed."""
        files = []
        for path in self._paths:
            try:
                inside = sorted(it for it in path.iterdir() if not it.name.startswith("."))
                files += [it for it in inside if it.suffix.lower() in _SUFFIXES]
            except OSError:
                files.append(path)
        versions: dict[Path, tuple[int, ...]] = dict.fromkeys(files, ())
        for file in files:
            with suppress(OSError):
                stat = file.stat()
                versions[file] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        return versions


def _encode(path: Path, prompt: pb.Prompt, tokenizer: Tokenizer | None) -> _TokenIds:
    if prompt.HasField("token_ids"):
        return np.array(prompt.token_ids.ids, np.int32)
    try:
        if tokenizer is None:
            raise OctavoError.invalid("prompt", "the model has no tokenizer; list ids")
        return np.array(tokenizer.encode_prompt(prompt), np.int32)
    except OctavoError as error:
        raise StartupError(f"cannot use --public-prefix {path}: {error}") from None


def _read(path: Path) -> pb.Prompt:
    """A .json file lists token ids or chat messages. Any other file holds the text itself."""
    try:
        if not (text := read_text(path)).strip():
            raise ValueError("it is empty")
        if path.suffix.lower() != ".json":
            return pb.Prompt(text=text)
        items = json.loads(text)
        if not (isinstance(items, list) and items):
            raise ValueError("it must hold a list of token ids or of chat messages")
        is_chat = isinstance(items[0], dict)
        return ParseDict(
            {"chat": {"messages": items}} if is_chat else {"token_ids": {"ids": items}}, pb.Prompt()
        )
    except (OSError, ValueError, ParseError, RecursionError) as error:
        raise StartupError(f"cannot use --public-prefix {path}: {error}") from None
