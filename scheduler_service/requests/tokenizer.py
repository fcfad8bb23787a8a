"""The model's tokenizer and chat template."""

import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from octavo_api.errors import OctavoError
from octavo_api.process import StartupError
from octavo_api.v1 import request_pb2

# What transformers' clean_up_tokenization_spaces replaces, in its order.
_CLEAN_UPS = tuple(
    (spaced, spaced.strip())
    for spaced in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
)
# transformers replaces its own module as it loads, so a second thread would get a stale one.
_IMPORTING = threading.Lock()


def import_transformers() -> Any:
    """Takes seconds, so the server starts it early, on a thread."""
    with _IMPORTING:
        from transformers import AutoTokenizer

    return AutoTokenizer


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                (Path(folder) / Path(name).name).write_bytes(data)
            try:
                self._wrapper = import_transformers().from_pretrained(
                    folder, trust_remote_code=False
                )
                self._backend = self._wrapper.backend_tokenizer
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
        self.has_chat_template = bool(self._wrapper.chat_template)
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
        messages = [{"role": m.role, "content": m.content} for m in chat.messages]
        try:
            text = self._wrapper.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template can raise anything on messages it does not expect.
            raise OctavoError.invalid("prompt.chat", f"the chat template says: {error}") from None
        # The template writes BOS itself if the model wants one.
        return self.encode(text, add_special_tokens=False)

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=False)
        return text
