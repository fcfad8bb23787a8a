"""Lets free text, such as a model's reasoning, come before what a grammar describes."""

from collections.abc import Mapping

from gpu_worker.guided.markers import SPACE, MarkerRules
from octavo_api.v1 import request_pb2


def preamble_rules(
    preamble: request_pb2.Preamble, special_ids: Mapping[str, int], rest: str
) -> str:
    """Returns a grammar of the preamble followed by `rest`, which names another grammar."""
    rules = MarkerRules(special_ids)
    first = f"{rules.until(preamble.closing)} {rules.sequence([SPACE])}"
    if preamble.opening:
        # Some models write a line break before they open their reasoning.
        opening = rules.until(preamble.opening, r"/\n?/")
        first = f"({opening} {first})?"
    return "\n".join([f"start: {first} {rest}", *rules.lines])
