"""Writes each kind of guide in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import GrammarParser, RuleNode, RuleRefNode, resolve

from gpu_worker.guided.errors import GuideError, cause
from gpu_worker.guided.preamble import preamble_rules
from gpu_worker.guided.schema.embedding import json_rule
from gpu_worker.guided.schema.reading import read_json
from gpu_worker.guided.schema.translation import translate
from gpu_worker.guided.structural_tag import Structure, read_structural_tag
from gpu_worker.guided.tool_calls import reply_rules
from octavo_api.v1 import request_pb2

# Token forcing is off, because it narrows a mask to the tokenizer's own spelling of fixed text.
# That may be a special token or one that the request bans, and finding it can take any time.
OPTIONS = '\n%llguidance {"no_forcing": true}\n'
TEXT = "/(?s:.)+/"
_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_LARK_START = re.compile(r"^[ \t]*[?!]?start\b", re.MULTILINE)
_LARK_QUOTED = re.compile(r'(?:#|//).*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/')
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


def to_lark(guide: request_pb2.Guide, special_ids: Mapping[str, int]) -> str:
    """Returns one grammar, or a list of them in which each refers to the next by name."""
    grammars = {}
    if guide.WhichOneof("kind") or not guide.HasField("tool_calls"):
        grammars["answer"] = _from_kind(guide, special_ids)
    if guide.HasField("tool_calls"):
        answer = "@answer" if grammars else None
        grammars["reply"] = reply_rules(guide.tool_calls, special_ids, answer)
    if guide.HasField("preamble"):
        grammars["preamble"] = preamble_rules(guide.preamble, special_ids, f"@{[*grammars][-1]}")
    named = [
        {"name": name, "lark_grammar": it + OPTIONS} for name, it in reversed(grammars.items())
    ]
    return json.dumps({"grammars": named}) if len(named) > 1 else named[0]["lark_grammar"]


def _from_kind(guide: request_pb2.Guide, special_ids: Mapping[str, int]) -> str:
    match guide.WhichOneof("kind"):
        case "any_json" if guide.any_json:
            rules = f"start: {_json({})}"
        case "json_schema":
            rules = f"start: {_json(read_json(guide.json_schema, 'the schema'))}"
        case "regex":
            rules = _from_regex(guide.regex)
        case "ebnf":
            rules = (_from_gbnf if _GBNF_ROOT.search(guide.ebnf) else _from_lark)(guide.ebnf)
        case "choices" if guide.choices.values:
            rules = _from_choices(guide.choices.values)
        case "structural_tag":
            rules = _from_structures(read_structural_tag(guide.structural_tag), special_ids)
        case _:
            raise GuideError("the guide is empty")
    return rules


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _from_choices(choices: Sequence[str]) -> str:
    # The choices form one terminal, so the parser's limit on the width of a row does not apply.
    return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices))


def _json(schema: Any) -> str:
    return json_rule(translate(schema))


def _from_structures(structures: Sequence[Structure], special_ids: Mapping[str, int]) -> str:
    """A special token's trigger also fires when it is spelt out, as the text looks the same."""
    names = sorted(filter(None, special_ids), key=len, reverse=True)
    special = re.compile(f"({'|'.join(map(re.escape, names))})" if names else "(?!)")

    def marker(text: str) -> str:
        parts = filter(None, special.split(text))
        return " ".join(f"<[{special_ids[p]}]>" if p in special_ids else literal(p) for p in parts)

    numbers = {trigger: i for i, trigger in enumerate({it.trigger: 0 for it in structures})}
    # The rules are lazy, so that free text ends at the first trigger.
    rules = [f"trigger{i}[lazy]: {TEXT}? {literal(trigger)}" for trigger, i in numbers.items()]
    for i, (trigger, begin, schema, end) in enumerate(structures):
        heads = [f"trigger{numbers[trigger]} {marker(begin.removeprefix(trigger))}"]
        if special.match(begin):
            heads.append(f"{TEXT}? {marker(begin)}")
        elif special.search(trigger):
            raise GuideError(
                cause(f"a trigger with a special token must start with one: {trigger!r}")
            )
        rules.append(f"tag{i}: ({' | '.join(heads)}) body{i} {marker(end)}")
        rules.append(f"body{i}: {_json(schema)}")
    tags = " | ".join(f"tag{i}" for i in range(len(structures)))
    return "\n".join([f"start: ({tags})* {TEXT}?", *rules])


def _from_regex(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise GuideError("the regex ends in a lone backslash")
    # As in JSON schemas, \d and \w are ASCII.
    return f"start: /{regex_to_lark(regex, 'dw')}/" if regex else 'start: ""'


def _from_gbnf(text: str) -> str:
    try:
        rules = GrammarParser().parse(_GBNF_ESCAPE.sub(_spell_out, text))
        # The converter makes a terminal of each rule without recursion, except the root. One
        # terminal is matched exactly and fast, while each of several takes all that it can.
        rules["whole-output"] = RuleNode("whole-output", rules["root"].alternatives, "")
        rules["root"].alternatives = RuleRefNode("whole-output")
        resolve(rules)
        return "\n".join(map(str, rules.values()))
    except RecursionError:
        raise GuideError("the grammar is nested too deeply") from None
    except Exception as error:  # The converter raises plain Exceptions.
        raise GuideError(f"the grammar is not valid GBNF: {cause(str(error))}") from None


def _spell_out(escape: re.Match[str]) -> str:
    """The converter drops the leading zeros of a Unicode escape, which Lark then refuses."""
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _from_lark(text: str) -> str:
    # llguidance would read text that begins with a brace as a format of its own.
    if not _LARK_START.search(text) or text.lstrip().startswith("{"):
        raise GuideError("the grammar needs a rule `root ::=` (GBNF) or `start:` (Lark)")
    syntax = _LARK_QUOTED.sub(" ", text)
    if re.search(r"\btemperature\s*=", syntax):
        raise GuideError("a rule cannot set a temperature")
    if re.search(r"<[^<>\s]+>", syntax):
        raise GuideError("a grammar describes text, and cannot name tokens with <...>")
    return text
