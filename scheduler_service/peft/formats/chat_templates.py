"""Reads the chat templates that a tokenizer or a processor saved beside an adapter."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from octavo_api.adapter_folder import (
    CONFIGS_WITH_TEMPLATES,
    DEFAULT_TEMPLATE,
    SIDE_FILES,
    TEMPLATE_FOLDER,
    TOKENIZER_CONFIG,
)
from octavo_api.adapter_format import ChatFormat
from octavo_api.settings.text_files import read_text
from scheduler_service.peft.refusals import refuse

MAX_TEMPLATES = 32
# The scheduler keeps every stored adapter's templates in memory.
MAX_TEMPLATE_BYTES = 256 << 10
_NAMED_TEMPLATE = re.compile(rf"{TEMPLATE_FOLDER}/([^/\0]{{1,128}})\.jinja")


def is_side_file(file_name: str) -> bool:
    return file_name in SIDE_FILES or _template_name(file_name) is not None


def read_chat_format(files: Mapping[str, Path]) -> ChatFormat:
    """As in transformers, .jinja files take precedence over a template inside a JSON file."""
    templates = {
        name: _read(file_name, path)
        for file_name, path in sorted(files.items(), reverse=True)
        if (name := _template_name(file_name))
    }
    configs = {name: read_json(name, files[name]) for name in CONFIGS_WITH_TEMPLATES & files.keys()}
    for file_name in CONFIGS_WITH_TEMPLATES:
        if not templates and file_name in configs:
            templates = _templates_in(file_name, configs[file_name])
    templates = {name: source for name, source in templates.items() if source}
    special_tokens = named_tokens(configs.get(TOKENIZER_CONFIG, {}))
    _check_size(templates, special_tokens)
    # Only the tokens that a template reads belong to the adapter's version.
    words = {word for source in templates.values() for word in re.findall(r"\w+", source)}
    return ChatFormat(templates, {name: special_tokens[name] for name in words & {*special_tokens}})


def _template_name(file_name: str) -> str | None:
    if file_name == DEFAULT_TEMPLATE:
        return "default"
    found = _NAMED_TEMPLATE.fullmatch(file_name)
    return found[1] if found else None


def _templates_in(file_name: str, config: Mapping[str, Any]) -> dict[str, str]:
    value = config.get("chat_template") or {}
    try:
        if isinstance(value, list):
            value = {entry["name"]: entry["template"] for entry in value}
        templates = value if isinstance(value, dict) else {"default": value}
        if all(isinstance(text, str) for entry in templates.items() for text in entry):
            return templates
    except (KeyError, TypeError):
        pass
    raise refuse(file_name, "chat_template must be a string, or a list of names and templates")


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """A token is saved as its text, as an object with that text, or as null if it is unset."""
    tokens = {}
    for name, value in config.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str | None):
            tokens[name] = text or ""
    return tokens


def _check_size(templates: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
    if len(templates) > MAX_TEMPLATES:
        raise refuse("chat_template", f"there are {len(templates)}, over the limit {MAX_TEMPLATES}")
    texts = (*templates, *templates.values(), *special_tokens.values()) if templates else ()
    try:
        num_bytes = sum(len(text.encode()) for text in texts)
    except UnicodeError:
        raise refuse("chat_template", "holds an unpaired surrogate, which is not text") from None
    if num_bytes > MAX_TEMPLATE_BYTES:
        raise refuse("chat_template", f"is over the limit of {MAX_TEMPLATE_BYTES} bytes in all")


def read_json(file_name: str, path: Path) -> dict[str, Any]:
    try:
        config = json.loads(_read(file_name, path))
    except (RecursionError, ValueError) as error:
        raise refuse(file_name, f"is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise refuse(file_name, "must hold a JSON object")
    return config


def _read(file_name: str, path: Path) -> str:
    try:
        return read_text(path)
    except ValueError as error:
        raise refuse(file_name, f"cannot be read: {error}") from None
