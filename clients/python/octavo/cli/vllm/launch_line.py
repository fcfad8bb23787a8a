"""Reads the arguments of `vllm serve`, in all the ways that vLLM lets them be written."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import yaml

from octavo.cli.vllm.table import KEY_FLAGS, RULES, SHORT_FLAGS
from octavo_api.settings.core import FIELDS, SettingsError
from octavo_api.settings.text_files import read_text

# A line may also hold Octavo's own flags, where vLLM has none of that name.
_OWN_FLAGS = {name.replace("_", "-") for name in FIELDS}
_VLLM_FLAGS = {*RULES, *KEY_FLAGS, "model", "config"}
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[^=\s]+)?)(?:=(.*))?", re.DOTALL)
_OPPOSITES = {"enable": "disable", "disable": "enable"}
# YAML's aliases can make a small file stand for a huge value.
_MAX_VALUE_CHARS = 1 << 20

# This maps each flag's full name, without dashes, to True or False, text, a list or a dict.
Flags = dict[str, Any]


def read_launch_line(arguments: Sequence[str]) -> Flags:
    """Returns the flags of the line and of its --config file. The model is among them."""
    groups: list[list[str]] = [["--model"]]
    for word in arguments:
        # vLLM reads -O3 as -O 3.
        word = re.sub(r"^-O(?=[0-9])", "-O=", word)
        if _FLAG.fullmatch(word):
            groups.append([word])
        else:
            groups[-1].append(word)
    flags: Flags = {}
    for word, *values in groups if len(groups[0]) > 1 else groups[1:]:
        match = _FLAG.fullmatch(word)
        assert match
        spelt, keys, attached = match.groups()
        values = values if attached is None else [attached, *values]
        _add(flags, spelt, keys, values[0] if len(values) == 1 else values or True)
    if (path := flags.pop("config", None)) is not None:
        flags = _read_config(str(path)) | flags
    return flags


def full_name(spelt: str) -> tuple[str, bool]:
    """Returns the flag that a spelling stands for, and whether the spelling negates it."""
    if not spelt.startswith("--"):
        return SHORT_FLAGS.get(spelt[1:], spelt[1:]), False
    name = spelt[2:].replace("_", "-")
    for bare, is_negated in ((name, False), (name.removeprefix("no-"), True)):
        verb, _, rest = bare.partition("-")
        if bare in _VLLM_FLAGS or bare in _OWN_FLAGS:
            return bare, is_negated
        if verb in _OPPOSITES and (opposite := f"{_OPPOSITES[verb]}-{rest}") in _VLLM_FLAGS:
            return opposite, not is_negated
    # As in any program that uses argparse, the start of a name will do if only one flag has it.
    longer = [flag for flag in _VLLM_FLAGS if flag.startswith(name)]
    return longer[0] if len(longer) == 1 else name, False


def _add(flags: Flags, spelt: str, dotted_keys: str, value: Any) -> None:
    """Records a flag. A later one replaces an earlier, except that dotted keys are merged."""
    name, is_negated = full_name(spelt)
    keys = dotted_keys.split(".")[1:]
    if name in KEY_FLAGS:
        name, *keys = KEY_FLAGS[name]
    if is_negated and not isinstance(value, bool):
        raise SettingsError(f"{spelt} takes no value")
    if not keys:
        flags[name] = not value if is_negated else value
        return
    holder = flags
    for key in (name, *keys[:-1]):
        inner = _parsed(holder.get(key))
        holder[key] = inner if isinstance(inner, dict) else {}
        holder = holder[key]
    if keys[-1].endswith("+"):
        key = keys[-1].removesuffix("+")
        holder[key] = [*holder.get(key, ()), *str(value).split(",")]
    else:
        holder[keys[-1]] = _parsed(value)


def _parsed(value: Any) -> Any:
    """Reads a dotted flag's value, which is JSON or else plain text."""
    if value in ("True", "False"):
        return value == "True"
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _read_config(path: str) -> Flags:
    try:
        table = yaml.safe_load(read_text(path)) or {}
        size = 0
        for piece in json.JSONEncoder(default=str).iterencode(table):
            if (size := size + len(piece)) > _MAX_VALUE_CHARS:
                raise ValueError(f"its values exceed {_MAX_VALUE_CHARS} characters")
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a key.
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingsError(f"cannot read {path}: it is not valid YAML{place}") from None
    except (OSError, TypeError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise SettingsError(f"cannot read {path}: {error}") from None
    if not isinstance(table, dict):
        raise SettingsError(f"{path} must be a YAML file that maps vLLM's flags to their values")
    flags: Flags = {}
    for key, value in table.items():
        name, dot, keys = str(key).partition(".")
        if isinstance(value, list):
            value = [item if isinstance(item, dict) else str(item) for item in value] or None
        elif not isinstance(value, bool | dict | None):
            value = str(value)
        if value is not None:
            _add(flags, f"--{name.removeprefix('--')}", dot + keys, value)
    return flags
