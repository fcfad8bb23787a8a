"""Writes each kind of guide in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from gpu_worker.guided.errors import GuideError, cause
from octavo_api.v1 import request_pb2

MAX_SCHEMA_DEPTH = 100

# Forcing narrows a mask to the tokenizer's own spelling of fixed text. That spelling may be a
# special token, or one that the request bans, and finding it has no bound on its time.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_LARK_START = re.compile(r"^[ \t]*[?!]?start\b", re.MULTILINE)
_LARK_TEMPERATURE = re.compile(r"^[ \t]*[\w?!-]+[ \t]*\[[^\]\n]*\btemperature\b", re.MULTILINE)


def to_lark(guide: request_pb2.Guide) -> str:
    match guide.WhichOneof("kind"):
        case "any_json" if guide.any_json:
            rules = _from_schema("{}")
        case "json_schema":
            rules = _from_schema(guide.json_schema)
        case "regex":
            rules = f"start: /{regex_to_lark(guide.regex, 'dw')}/" if guide.regex else 'start: ""'
        case "ebnf":
            rules = _from_ebnf(guide.ebnf)
        case "choices" if guide.choices.values:
            rules = _from_choices(guide.choices.values)
        case _:
            raise GuideError("the guide is empty")
    return rules + _OPTIONS


def _from_choices(choices: Sequence[str]) -> str:
    # As one terminal, their number is not limited by the width of the parser's rows.
    literals = (json.dumps(choice, ensure_ascii=False) for choice in choices)
    return "start: CHOICE\nCHOICE: " + " | ".join(literals).replace("\x7f", r"\u007f")


def _from_ebnf(text: str) -> str:
    if _GBNF_ROOT.search(text):
        try:
            return gbnf_to_lark(text)
        except RecursionError:
            raise GuideError("the grammar is nested too deeply") from None
        except Exception as error:  # The converter raises plain Exceptions.
            raise GuideError(f"the grammar is not valid GBNF: {cause(str(error))}") from None
    # llguidance would read text that begins with a brace as a format of its own.
    if not _LARK_START.search(text) or text.lstrip().startswith("{"):
        raise GuideError("the grammar needs a rule `root ::=` (GBNF) or `start:` (Lark)")
    if _LARK_TEMPERATURE.search(text):
        raise GuideError("a rule cannot set a temperature")
    # Without a tokenizer, llguidance stops at the first token that is named instead of spelt.
    if "no tokenizer" in LLMatcher.validate_grammar(text):
        raise GuideError("a grammar describes text, and cannot name tokens with <...>")
    return text


def _from_schema(text: str) -> str:
    too_deep = GuideError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    try:
        schema = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise GuideError(f"the schema is not JSON: {error}") from None
    if _depth(schema) > MAX_SCHEMA_DEPTH:
        raise too_deep
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    if not isinstance(schema, dict):
        raise GuideError("the schema must be an object or a boolean")
    if "x-guidance" in schema:
        raise GuideError("the schema keyword x-guidance is not supported")
    return "start: %json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS})


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    return depth
