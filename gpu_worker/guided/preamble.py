"""Lets free text, such as a model's reasoning, come before what a grammar describes."""

import json
from collections.abc import Mapping

from gpu_worker.guided.lark import OPTIONS, TEXT, literal
from octavo_api.v1 import request_pb2

# White space is bounded, so that a model cannot put off its answer for ever.
_SPACE = r"/[ \t\r\n]{1,8}/"


def with_preamble(
    grammar: str, preamble: request_pb2.Preamble, special_ids: Mapping[str, int]
) -> str:
    """Returns llguidance's format for several grammars, which keeps their rules' names apart."""

    def marker(text: str) -> str:
        return f"<[{special_ids[text]}]>" if text in special_ids else literal(text)

    closing = marker(preamble.closing)
    if preamble.closing in special_ids:
        thought = f"thought: {TEXT}? {closing}"
    else:
        # The rule is lazy, so that the reasoning ends at the first closing marker.
        thought = f"thought[lazy]: {TEXT}? {closing}"
    first = f"thought {_SPACE}?"
    if preamble.opening:
        first = f"({marker(preamble.opening)} {first})?"
    outer = {"lark_grammar": f"start: {first} @answer\n{thought}{OPTIONS}"}
    return json.dumps({"grammars": [outer, {"name": "answer", "lark_grammar": grammar}]})
