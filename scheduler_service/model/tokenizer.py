"""The model's tokenizer: from a text or a chat to token ids, and back."""

import copy
import json
import pickle
import re
import secrets
import tempfile
import threading
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from octavo_api.adapter_format import AddedToken
from octavo_api.runtime.process import StartupError
from octavo_api.v1 import request_pb2
from scheduler_service.adapter import Adapter
from scheduler_service.model.added_tokens import extended_backend
from scheduler_service.model.chat_renderer import ChatRenderer
from scheduler_service.model.control_tokens import MarkedText, any_of, looks_like_markup
from scheduler_service.model.renderer_protocol import RendererSetup
from scheduler_service.model.window_cache import WindowCache
from scheduler_service.model.windowed_encoding import WINDOW_CHARS, Stretch, encode_in_windows

# transformers' clean_up_tokenization_spaces makes these replacements, in this order.
_CLEAN_UPS = tuple(
    (spaced, spaced.strip())
    for spaced in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
)
# A call cannot be interrupted, and this bounds its time and its memory.
_MAX_BATCH_CHARS = 1 << 18
# These attributes hold caches or processes, which each process has for itself.
_REBUILT = ("chat", "text_of", "plain_text_of", "_windows", "_known_bytes", "_marked_encoder")
_NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
# Byte-level BPE spells a printable byte as itself, and the others as characters from 256 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_SPELT_BYTES = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
# transformers replaces its own module as it loads, so a second thread would get a stale one.
_IMPORTING = threading.Lock()


def import_transformers() -> Any:
    """Returns AutoTokenizer. The import is slow, so a server starts it while its workers load."""
    with _IMPORTING:
        from transformers import AutoTokenizer

    return AutoTokenizer


@dataclass(frozen=True)
class EncodeOptions:
    """What one request adds to the tokenising of its prompt."""

    adapter: Adapter | None = None  # Its chat templates take the place of the model's.
    # Tokenising may stop with TooManyTokensError past this. The caller checks the exact length.
    max_tokens: int | None = None
    truncates: bool = False  # Past `max_tokens`, the rest of the text may be dropped instead.
    audience: bytes = b""  # Only prompts of the same audience reuse each other's tokenising.
    # Once this is set, the work stops with CancelledError.
    cancelled: threading.Event = field(default_factory=threading.Event)


NO_OPTIONS = EncodeOptions()


class PairForm(NamedTuple):
    """The ids that the tokenizer puts before, between and after the texts of a pair."""

    opening: "array[int]"
    middle: "array[int]"
    closing: "array[int]"
    # If the second text's tokens have type 1, the last so many of these ids have it too.
    num_second_type: int | None

    @property
    def num_ids(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)


class TooManyTokensError(Exception):
    """The start of a text has more tokens than were allowed, so the rest was not tokenised."""

    def __init__(self, num_tokens: int) -> None:
        super().__init__(f"at least {num_tokens} tokens")
        self.num_tokens = num_tokens


class Tokenizer:
    """Any number of threads may use it at once."""

    def __init__(
        self,
        files: Mapping[str, bytes],
        chat_template: str | None = None,
        trusts_chat_text: bool = False,
    ) -> None:
        """`files` are keyed by their names, without any folder.

        `chat_template` replaces the model's own. With `trusts_chat_text`, a control token that is
        spelt in a user's message or a tool's result keeps its meaning.
        """
        wrapper = _load(files)
        self._backend = wrapper.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        ids = self._backend.get_vocab().values()
        # Given only its settings, transformers builds a tokenizer that knows no words.
        if all(i in added for i in ids):
            raise StartupError(
                f"cannot load the model's tokenizer: {', '.join(sorted(files))} hold no "
                "vocabulary. The model needs its tokenizer.json."
            )
        self.num_ids: int = max(ids) + 1
        self.eos_token_id: int | None = wrapper.eos_token_id
        # BPE keeps the text's own spaces, so transformers ignores the setting there.
        is_bpe = type(self._backend.model).__name__ == "BPE"
        is_cleaned = wrapper.clean_up_tokenization_spaces and not is_bpe
        # `decode` leaves these replacements to its caller, because they span tokens.
        self.clean_ups = _CLEAN_UPS if is_cleaned else ()
        opening, closing = _ids_around_a_text(self._backend)
        self.opening_ids, self.closing_ids = array("i", opening), array("i", closing)
        self.pair_form = _pair_form(self._backend, "token_type_ids" in wrapper.model_input_names)

        self._unknown_id: int | None = wrapper.unk_token_id
        special, markup = self._index_added_tokens()
        # If this is set, a token of whole characters has the same text wherever it stands.
        self.is_byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)
        # transformers parses a reply by this. It describes the model's own chat template.
        declared = None if chat_template else getattr(wrapper, "response_template", None)
        self.response_template = json.dumps(declared) if declared else ""
        self._mark = f"\0{secrets.token_hex(6)}"
        variables = dict(wrapper.special_tokens_map)
        setup = RendererSetup(variables, special, markup, self._mark, trusts_chat_text)
        self._chat_arguments = setup, wrapper.chat_template, chat_template
        self.chat = ChatRenderer(*self._chat_arguments)

    def export(self) -> bytes:
        """Packs the tokenizer for an engine process, which then need not import transformers."""
        return pickle.dumps({name: it for name, it in vars(self).items() if name not in _REBUILT})

    @classmethod
    def restore(cls, exported: bytes) -> "Tokenizer":
        own = cls.__new__(cls)
        vars(own).update(pickle.loads(exported))
        own._index_added_tokens()
        own.chat = ChatRenderer(*own._chat_arguments)
        return own

    def _index_added_tokens(self) -> tuple[list[str], list[str]]:
        """Sets all that depends on the added tokens. Returns the special ones and the markup."""
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: Mapping[int, str] = {i: token.content for i, token in added.items()}
        self._windows = WindowCache()
        special = {token.content: i for i, token in added.items() if token.special}
        markup = {
            token.content: i
            for i, token in added.items()
            if not token.special and looks_like_markup(token.content)
        }
        self.special_ids = frozenset(special.values())
        self.special_id_of: Mapping[str, int] = special
        self.special_pattern = re.compile(any_of(special))
        self._control_ids = frozenset([*special.values(), *markup.values()])
        self._control_pattern = re.compile(any_of([*special, *markup]))
        # Any unknown character gives the unknown token, so that one proves no forgery.
        self._forgeable_ids = np.array(sorted(self._control_ids - {self._unknown_id}), np.int32)
        self._known_bytes: dict[int, bytes] = {}
        decode = partial(self._backend.decode, skip_special_tokens=False)
        # This gives the text of a token by itself.
        self.text_of: Callable[[int], str] = cache(lambda token_id: decode([token_id]))
        # This gives the text of an ordinary token if it is the same wherever the token stands.
        self.plain_text_of: Callable[[int], str | None] = cache(self._plain_text_of)
        return [*special], [*markup]

    def _plain_text_of(self, token_id: int) -> str | None:
        if not self.is_byte_level or token_id in self.special_ids:
            return None
        return None if "\ufffd" in (text := self.text_of(token_id)) else text

    def with_added_tokens(self, tokens: Sequence[AddedToken]) -> "Tokenizer":
        """Returns an adapter's tokenizer. It raises ValueError if the ids do not fit this one's."""
        own = copy.copy(self)
        vars(own).pop("_marked_encoder", None)
        own._backend = extended_backend(self._backend, tokens)
        own.num_ids = max(self.num_ids, tokens[-1].id + 1)
        own.chat = self.chat.with_control_tokens(*own._index_added_tokens())
        return own

    def id_of(self, piece: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(piece)
        return token_id

    def encode(
        self, text: str, options: EncodeOptions = NO_OPTIONS, *, add_special_tokens: bool = True
    ) -> "array[int]":
        """Control tokens that are spelt in the text keep their meaning."""
        stretches = encode_in_windows(self._backend, text, self._windows, options.audience)
        token_ids = _collect(stretches, options)
        return self.opening_ids + token_ids + self.closing_ids if add_special_tokens else token_ids

    def encode_short_texts(self, texts: Iterable[str]) -> dict[str, "array[int]"]:
        """Returns the own ids of as many short texts as one call can take, on several cores."""
        short = [text for text in texts if len(text) <= WINDOW_CHARS]
        short = short[: bisect_right([*accumulate(map(len, short))], _MAX_BATCH_CHARS)]
        encodings = self._backend.encode_batch_fast(short, add_special_tokens=False)
        return {text: array("i", it.ids) for text, it in zip(short, encodings, strict=True)}

    def encode_prompt(
        self, prompt: request_pb2.Prompt, options: EncodeOptions = NO_OPTIONS
    ) -> "array[int]":
        """The prompt must be a text or a chat."""
        if not prompt.HasField("chat"):
            return self.encode(prompt.text, options)
        rendered = self.chat.render(prompt.chat, options.adapter, options.cancelled)
        return self.encode_marked(rendered, options)

    def encode_marked(self, rendered: MarkedText, options: EncodeOptions) -> "array[int]":
        """Gives a control token's id only where the text marks it. The template has written BOS."""
        if not rendered.has_quotes:
            token_ids = self.encode(self.unmark(rendered.text), options, add_special_tokens=False)
            # A normalizer can make a control token out of characters that only look like one.
            num_control = np.isin(token_ids, self._forgeable_ids).sum()
            if num_control <= rendered.text.count(self._mark):
                return token_ids
        return _collect(self._marked_encoder.encode(rendered.text, options.audience), options)

    def mark(self, text: str) -> str:
        """Marks every control token in a text that the server itself has written."""
        return self._control_pattern.sub(lambda match: self._mark + match[0], text)

    def unmark(self, text: str) -> str:
        return text.replace(self._mark, "")

    @cached_property
    def _marked_encoder(self) -> "_MarkedEncoder":
        forgeable = self._forgeable_ids.tolist()
        return _MarkedEncoder(self._backend, self.num_ids, self._control_ids, forgeable, self._mark)

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=False)
        return text

    def decode_whole(self, token_ids: list[int]) -> str:
        """Decodes a whole text as transformers does. It releases the GIL, which `decode` holds."""
        text: str = self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        for spaced, cleaned in self.clean_ups:
            text = text.replace(spaced, cleaned)
        return text

    def piece(self, token_id: int) -> str:
        """Returns a token as the vocabulary spells it."""
        return self._backend.id_to_token(token_id) or ""

    def token_bytes(self, token_ids: Sequence[int]) -> list[bytes]:
        """Returns what each token adds to a text.

        Each is decoded after another token, since the first of a text may lose its space.
        """
        before = self.encode("a", add_special_tokens=False).tolist()
        start = len(self.decode(before))
        runs = [[*before, token_id] for token_id in token_ids]
        texts = self._backend.decode_batch(runs, skip_special_tokens=False)
        return [
            self._broken_bytes(token_id, text[start:])
            if "\ufffd" in text
            else text[start:].encode()
            for token_id, text in zip(token_ids, texts, strict=True)
        ]

    def bytes_of(self, token_id: int) -> bytes:
        """Works as `token_bytes` does, for one token, and remembers the result."""
        if (data := self._known_bytes.get(token_id)) is None:
            data = self._known_bytes[token_id] = self.token_bytes([token_id])[0]
        return data

    def _broken_bytes(self, token_id: int, text: str) -> bytes:
        piece: str = self._backend.id_to_token(token_id)
        if match := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(match[1])
        try:
            return piece.translate(_SPELT_BYTES).encode("latin-1")
        except UnicodeError:  # The token is the replacement character itself.
            return text.encode()


class _MarkedEncoder:
    """A second tokenizer that knows control tokens only with the mark before them.

    It shares the first one's vocabulary and merges, so it takes little memory.
    """

    def __init__(
        self,
        original: tokenizers.Tokenizer,
        num_ids: int,
        control_ids: frozenset[int],
        forgeable_ids: Iterable[int],
        mark: str,
    ) -> None:
        self._backend = tokenizers.Tokenizer(original.model)
        self._windows = WindowCache()
        self._backend.normalizer = original.normalizer
        self._backend.pre_tokenizer = original.pre_tokenizer
        added = original.get_added_tokens_decoder()
        for token_id in control_ids:
            token = added[token_id]
            added[token_id] = tokenizers.AddedToken(
                mark + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
        # New tokens are numbered from the vocabulary's size. If its ids have gaps, the first of
        # those numbers are taken, so unused tokens take them.
        num_taken = num_ids - original.get_vocab_size(with_added_tokens=False)
        self._backend.add_tokens([f"{mark}{mark}{index}" for index in range(num_taken)])
        self._backend.add_tokens(list(added.values()))
        self._original_ids: dict[int, list[int]] = {}
        # A vocabulary may hold a control token as an ordinary piece too, as T5's holds "</s>".
        for token_id in forgeable_ids:
            if piece := original.model.id_to_token(token_id):
                tokens = (token for char in piece for token in original.model.tokenize(char))
                self._original_ids[token_id] = [token.id for token in tokens]
        for token_id, token in added.items():
            own_id = self._backend.token_to_id(token.content)
            assert own_id is not None
            self._original_ids[own_id] = [token_id]

    def encode(self, text: str, audience: bytes) -> Iterator[Stretch]:
        """Works as `encode_in_windows` does, and yields the ids of the model's own tokenizer."""
        for ids, num_more in encode_in_windows(self._backend, text, self._windows, audience):
            yield Stretch([own for i in ids for own in self._original_ids.get(i, (i,))], num_more)


def _load(files: Mapping[str, bytes]) -> Any:
    """Returns the transformers tokenizer that the files hold."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            is_named_template = name.endswith(".jinja") and name != "chat_template.jinja"
            path = Path(folder, _NAMED_TEMPLATES_FOLDER * is_named_template, Path(name).name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
        try:
            wrapper = import_transformers().from_pretrained(folder, trust_remote_code=False)
            if not hasattr(wrapper, "backend_tokenizer"):
                raise ValueError(f"{type(wrapper).__name__} has no form as a tokenizer.json")
            # Older processors of vision models kept their template where no tokenizer reads it.
            for name in ("processor_config.json", "chat_template.json"):
                if name in files and "chat_template.jinja" not in files:
                    own = json.loads(files[name]).get("chat_template")
                    wrapper.chat_template = own or wrapper.chat_template
        except Exception as error:  # Each tokenizer format fails in its own way.
            raise StartupError(f"cannot load the model's tokenizer: {error}") from None
    return wrapper


def _ids_around_a_text(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the ids that the tokenizer puts before and after every text, such as BOS and EOS."""
    encoding = backend.encode("a")
    own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])


def _pair_form(backend: tokenizers.Tokenizer, has_types: bool) -> PairForm:
    encoding = backend.encode("a", "a")
    parts, place = [array("i"), array("i"), array("i")], 0
    for token_id, sequence in zip(encoding.ids, encoding.sequence_ids, strict=True):
        if sequence is None:
            parts[place].append(token_id)
        else:
            place = sequence + 1
    is_typed = (has_types and 1 in encoding.type_ids) or None
    types = zip(encoding.type_ids, encoding.sequence_ids, strict=True)
    count = sum(kind == 1 and sequence is None for kind, sequence in types)
    return PairForm(parts[0], parts[1], parts[2], is_typed and count)


def _collect(stretches: Iterator[Stretch], options: EncodeOptions) -> "array[int]":
    token_ids = array("i")
    for ids, num_more in stretches:
        token_ids.extend(ids)
        if options.cancelled.is_set():
            raise CancelledError
        if options.max_tokens is None or not num_more:
            continue
        if options.truncates and len(token_ids) > options.max_tokens:
            break
        if not options.truncates and len(token_ids) + num_more > options.max_tokens:
            raise TooManyTokensError(len(token_ids) + num_more)
    return token_ids
