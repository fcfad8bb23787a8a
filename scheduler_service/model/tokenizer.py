"""The model's tokenizer and chat template."""

import json
import re
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from octavo_api.runtime.process import StartupError
from octavo_api.v1 import request_pb2
from scheduler_service.model.chat_template import ChatTemplate

# What transformers' clean_up_tokenization_spaces replaces, in its order.
_CLEAN_UPS = tuple(
    (spaced, spaced.strip())
    for spaced in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
)
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
# Byte-level BPE spells a printable byte as itself, and the others as characters from 256 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_SPELT_BYTES = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
# transformers replaces its own module as it loads, so a second thread would get a stale one.
_IMPORTING = threading.Lock()


def import_transformers() -> Any:
    """Slow, so a server that expects a tokenizer starts it while its workers load."""
    with _IMPORTING:
        from transformers import AutoTokenizer

    return AutoTokenizer


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, files: Mapping[str, bytes], chat_template: str | None = None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                (Path(folder) / Path(name).name).write_bytes(data)
            try:
                self._wrapper = import_transformers().from_pretrained(
                    folder, trust_remote_code=False
                )
                self._backend = self._wrapper.backend_tokenizer
                # A vision model's processor has its own, which the tokenizer does not read.
                if "chat_template.json" in files and "chat_template.jinja" not in files:
                    own = json.loads(files["chat_template.json"])
                    self._wrapper.chat_template = own["chat_template"]
            except Exception as error:  # Each tokenizer format fails in its own way.
                raise StartupError(f"cannot load the model's tokenizer: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        ids = self._backend.get_vocab().values()
        # Given only its settings, transformers builds a tokenizer that knows no words.
        if all(i in added for i in ids):
            raise StartupError(
                f"cannot load the model's tokenizer: {', '.join(sorted(files))} hold no "
                "vocabulary. The model needs its tokenizer.json."
            )
        self.num_ids: int = max(ids) + 1
        self.eos_token_id: int | None = self._wrapper.eos_token_id
        self.chat = ChatTemplate(self._wrapper, chat_template)
        self.has_chat_template = bool(self.chat.source)
        # BPE keeps the text's own spaces, so transformers ignores the setting there.
        is_bpe = type(self._backend.model).__name__ == "BPE"
        is_cleaned = self._wrapper.clean_up_tokenization_spaces and not is_bpe
        # Replacements that `decode` leaves to its caller, because they span tokens.
        self.clean_ups = _CLEAN_UPS if is_cleaned else ()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Unlike encode, the batch call lets other threads run.
        encodings = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encodings[0].ids
        return ids

    def encode_chat(self, chat: request_pb2.Chat) -> list[int]:
        # The template writes BOS itself if the model wants one.
        return self.encode(self.chat.render(chat), add_special_tokens=False)

    def encode_prompt(self, prompt: request_pb2.Prompt) -> list[int]:
        """Of a chat or a text."""
        return (
            self.encode_chat(prompt.chat) if prompt.HasField("chat") else self.encode(prompt.text)
        )

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=False)
        return text

    def token_bytes(self, token_ids: Sequence[int]) -> list[bytes]:
        """Each is decoded after another token, since a text's first may lose its space."""
        before = self.encode("a", add_special_tokens=False)
        start = len(self.decode(before))
        runs = [[*before, token_id] for token_id in token_ids]
        texts = self._backend.decode_batch(runs, skip_special_tokens=False)
        return [
            self._broken_bytes(token_id, text[start:])
            if "\ufffd" in text
            else text[start:].encode()
            for token_id, text in zip(token_ids, texts, strict=True)
        ]

    def _broken_bytes(self, token_id: int, text: str) -> bytes:
        piece: str = self._backend.id_to_token(token_id)
        if match := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(match[1])
        try:
            return piece.translate(_SPELT_BYTES).encode("latin-1")
        except UnicodeError:  # The token is the replacement character itself.
            return text.encode()
