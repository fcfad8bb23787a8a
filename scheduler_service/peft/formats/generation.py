"""Reads the added tokens, end tokens and sampling defaults that a trainer saved with an adapter.

Trainers save whole copies of the model's tokenizer and generation config. Only what differs from
the served model becomes part of the adapter.
"""

import codecs
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from octavo_api.adapter_folder import GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from octavo_api.adapter_format import AddedToken, GenerationSettings
from octavo_api.adapter_pages import base_vocab_size
from octavo_api.sampling_defaults import SamplingDefaults, read_sampling_defaults
from octavo_api.v1.worker_pb2 import AdapterCapacity
from scheduler_service.peft.formats.chat_templates import named_tokens, read_json
from scheduler_service.peft.formats.stored_file import ImportedAdapter
from scheduler_service.peft.refusals import refuse

MAX_TOKENIZER_BYTES = 64 << 20
MAX_ADDED_TOKENS = 4096
_MAX_TOKEN_CHARS = 256
_MAX_END_TOKENS = 64
# Trainers round a resized embedding up to a multiple of 64 or 128.
_MAX_ROWS_WITHOUT_TOKEN = 255
_ADDED_TOKENS_KEY = re.compile(rb'(?<!\\)"added_tokens"\s*:\s*(?=\[)')
_MAX_ADDED_TOKENS_BYTES = 8 << 20


@dataclass(frozen=True)
class BaseVocabulary:
    """Describes the served model's tokens. The default is a model without a tokenizer."""

    num_ids: int = 0
    added_tokens: Mapping[int, str] = field(default_factory=dict)
    id_of: Callable[[str], int | None] = lambda text: None
    # This builds the tokenizer with an adapter's tokens, or raises ValueError if there is none.
    extend: Callable[[tuple[AddedToken, ...]], object] = lambda tokens: None
    end_token_ids: frozenset[int] = frozenset()
    sampling_defaults: SamplingDefaults = field(default_factory=dict)


def read_generation(
    files: Mapping[str, Path],
    imported: ImportedAdapter,
    capacity: AdapterCapacity,
    base: BaseVocabulary,
) -> GenerationSettings:
    tokenizer_config, config = (
        read_json(name, files[name]) if name in files else {}
        for name in (TOKENIZER_CONFIG, GENERATION_CONFIG)
    )
    sizes = [base_vocab_size(it) for it in capacity.modules if it.is_embedding]
    num_base_rows = max(sizes, default=0)
    num_rows = max(it.vocab_size for it in imported.modules.values()) or num_base_rows
    if max(imported.invocation_tokens, default=-1) >= num_rows > 0:
        raise refuse("alora_invocation_tokens", f"must be ids below {num_rows}")

    added: tuple[AddedToken, ...] = ()
    if base.num_ids:
        added = _new_tokens(_saved_tokens(files, tokenizer_config), base, num_rows)
        num_ids = max([base.num_ids, *(token.id + 1 for token in added)])
        if num_rows - max(num_ids, num_base_rows) > _MAX_ROWS_WITHOUT_TOKEN:
            problem = f"the adapter has {num_rows} rows, but its added tokens end at {num_ids}"
            raise refuse(TOKENIZER, f"{problem}. Save the tokenizer with it")

    end_ids = _end_ids(config, num_rows)
    if eos := named_tokens(tokenizer_config).get("eos_token"):
        eos_id = next((it.id for it in added if it.content == eos), base.id_of(eos))
        end_ids |= set() if eos_id is None else {eos_id}
    defaults, problems = read_sampling_defaults(config)
    if problems:
        raise refuse(GENERATION_CONFIG, problems[0])
    return GenerationSettings(
        imported.invocation_tokens,
        tuple(sorted(end_ids - base.end_token_ids)),
        added,
        {} if defaults == base.sampling_defaults else defaults,
    )


def _end_ids(config: Mapping[str, Any], num_rows: int) -> set[int]:
    value = config.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if len(ids) > _MAX_END_TOKENS or not all(type(it) is int and 0 <= it < num_rows for it in ids):
        problem = f"eos_token_id must be up to {_MAX_END_TOKENS} ids below {num_rows}"
        raise refuse(GENERATION_CONFIG, problem)
    return set(ids)


def _saved_tokens(
    files: Mapping[str, Path], tokenizer_config: Mapping[str, Any]
) -> list[AddedToken]:
    """transformers 4 lists the added tokens in both files, and transformers 5 only in the first."""
    file_name = TOKENIZER if TOKENIZER in files else TOKENIZER_CONFIG
    try:
        if TOKENIZER in files:
            entries = _added_tokens_in(files[TOKENIZER])
        else:
            by_id = tokenizer_config.get("added_tokens_decoder") or {}
            entries = [entry | {"id": int(key)} for key, entry in by_id.items()]
        return sorted({entry["id"]: _token(entry) for entry in entries}.values())
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise refuse(file_name, "its list of added tokens is missing or damaged") from None


def _added_tokens_in(path: Path) -> Any:
    """Parses only that list. The whole file would hold the GIL, and so the steps, for a second."""
    with path.open("rb") as file:
        data = file.read(MAX_TOKENIZER_BYTES)
    if not (found := _ADDED_TOKENS_KEY.search(data)):
        raise ValueError
    text, _ = codecs.utf_8_decode(data[found.end() : found.end() + _MAX_ADDED_TOKENS_BYTES])
    return json.JSONDecoder().raw_decode(text)[0]


def _token(entry: Mapping[str, Any]) -> AddedToken:
    token_id, content = entry["id"], entry["content"]
    if type(token_id) is not int or token_id < 0 or not content.encode():
        raise ValueError
    return AddedToken(token_id, content, *(bool(entry.get(it)) for it in AddedToken._fields[2:]))


def _new_tokens(
    saved: list[AddedToken], base: BaseVocabulary, num_rows: int
) -> tuple[AddedToken, ...]:
    """Passes over a token that has no row, such as a pad token that was added without resizing."""
    added = [it for it in saved if it.id < num_rows and base.added_tokens.get(it.id) != it.content]
    if len(added) > MAX_ADDED_TOKENS or any(len(it.content) > _MAX_TOKEN_CHARS for it in added):
        limits = f"{MAX_ADDED_TOKENS} tokens, of {_MAX_TOKEN_CHARS} characters each"
        raise refuse(TOKENIZER, f"may add up to {limits}")
    own_ids, next_id = {token.id for token in added}, base.num_ids
    for token in added:
        known_id = base.id_of(token.content)
        if token.id >= base.num_ids:
            fits, next_id = token.id == next_id, next_id + 1
        else:
            # Trainers rename reserved tokens, and mark existing words as added ones.
            fits = token.id in base.added_tokens or known_id == token.id
        if not fits or not (known_id is None or known_id in own_ids):
            problem = f"gives {token.content!r:.60} the id {token.id}"
            raise refuse(TOKENIZER, f"{problem}, so it does not extend the model's tokenizer")
    if len({token.content for token in added}) < len(added):
        raise refuse(TOKENIZER, "gives one added token two ids")
    if added:
        try:
            base.extend(tuple(added))
        except ValueError as error:
            raise refuse(TOKENIZER, f"does not extend the model's tokenizer: {error}") from None
    return tuple(added)
