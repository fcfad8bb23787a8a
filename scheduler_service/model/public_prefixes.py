"""Prompt prefixes that the operator has declared public, so that tenants share their KV cache."""

import json
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from google.protobuf.json_format import ParseDict, ParseError

from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from octavo_api.settings.text_files import read_text
from octavo_api.v1 import request_pb2 as pb
from scheduler_service.model.tokenizer import Tokenizer


class PublicPrefixes:
    def __init__(self, paths: Sequence[str]) -> None:
        self._prompts = {path: _read(path) for path in paths}
        self._token_ids: list[np.ndarray[tuple[int], np.dtype[np.int32]]] = []

    def tokenize(self, tokenizer: Tokenizer | None) -> None:
        self._token_ids = []
        for path, prompt in self._prompts.items():
            token_ids: Sequence[int] = prompt.token_ids.ids
            try:
                if not prompt.HasField("token_ids"):
                    if tokenizer is None:
                        raise OctavoError.invalid("prompt", "the model has no tokenizer; list ids")
                    token_ids = tokenizer.encode_prompt(prompt)
            except OctavoError as error:
                raise StartupError(f"cannot use --public-prefix {path}: {error}") from None
            self._token_ids.append(np.array(token_ids, np.int32))

    def num_public_tokens(self, token_ids: "array[int]") -> int:
        """Returns the length of the longest start that the prompt shares with a public prefix."""
        most = 0
        for public in self._token_ids:
            own = np.frombuffer(token_ids, np.int32)[: len(public)]
            differences = np.flatnonzero(own != public[: len(own)])
            most = max(most, int(differences[0]) if len(differences) else len(own))
        return most


def _read(path: str) -> pb.Prompt:
    """A .json file lists token ids or chat messages. Any other file holds the text itself."""
    try:
        if not (text := read_text(path)).strip():
            raise ValueError("it is empty")
        if Path(path).suffix.lower() != ".json":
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
