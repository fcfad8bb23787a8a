"""Every name of ours in docs/migrating.md exists."""

import inspect
import pkgutil
import re
from contextlib import suppress
from functools import reduce
from pathlib import Path

import pytest

import octavo
from octavo.cli.vllm.launch_line import full_name
from octavo.cli.vllm.table import RULES
from octavo_api.settings.core import FIELDS, value_type
from octavo_api.v1 import adapter_pb2, executor_pb2, request_pb2, response_pb2, stats_pb2

DOC = Path(__file__).parents[2] / "docs" / "migrating.md"
TEXT = re.sub(r"```.*?```", "", DOC.read_text(), flags=re.S)
ROWS = re.findall(r"^\| (.+) \| (.+) \|$", TEXT, re.M)
MESSAGES = {
    name: message.fields_by_name
    for module in (adapter_pb2, executor_pb2, request_pb2, response_pb2, stats_pb2)
    for name, message in module.DESCRIPTOR.message_types_by_name.items()
}
CLASSES = [getattr(octavo, name) for name in octavo.__all__]
# Prose may name a field, a keyword or a setting without its owner.
BARE_NAMES = {
    *(name for cls in CLASSES for name in dir(cls)),
    *inspect.signature(octavo.Multiplexer.generate).parameters,
    *FIELDS,
}


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def is_flag(span):
    name = span.removeprefix("--").replace("-", "_")
    negated = name.removeprefix("no_")
    return name in FIELDS or (negated in FIELDS and value_type(negated) is bool)


def exists(span):
    if span.startswith("--"):
        return is_flag(span)
    if span.startswith(("octavo_api.", "scheduler_service.", "gpu_worker.")):
        with suppress(ImportError, AttributeError):
            return bool(pkgutil.resolve_name(span))
        return False
    owner, _, member = span.partition("=")[0].partition(".")
    with suppress(AttributeError):
        reduce(getattr, filter(None, (owner, member)), octavo)
        return True
    if member:
        declared = getattr(getattr(octavo, owner, None), "__annotations__", ())
        return member in declared or member in MESSAGES.get(owner, ())
    return owner in BARE_NAMES


def shared_names(cell):
    """`A`: `x`, `y`; `B` stands for A.x, A.y and B."""
    for group in cell.split("; "):
        owner, *members = code_spans(group)
        yield owner
        yield from (f"{owner}.{name}" if ":" in group else name for name in members)


def test_the_names_that_we_share_exist():
    names = [name for left, ours in ROWS if ours.startswith("Same") for name in shared_names(left)]
    assert len(names) > 200
    assert [name for name in names if not exists(name)] == []


def test_our_own_names_exist():
    prose = re.sub(r"^\|.*$", "", TEXT, flags=re.M)
    spans = code_spans(" ".join([prose, *(ours for _, ours in ROWS)]))
    assert len(spans) > 100
    # Shapes are in brackets, and other tests check the metrics and vLLM's variable.
    names = [span for span in spans if not re.match(r"\[|octavo_(?!api)|/metrics|VLLM_", span)]
    assert [name for name in names if not exists(name)] == []


def test_the_vllm_flags_that_are_listed_have_rules():
    flags = [span for left, _ in ROWS for span in code_spans(left) if span.startswith("--")]
    assert len(flags) > 40
    assert [flag for flag in flags if full_name(flag)[0] not in RULES] == []


@pytest.mark.parametrize(
    "span", ["Nothing", "Request.nothing", "--no-dtype", "WorkerStatus.x", "octavo_api.nothing"]
)
def test_a_wrong_name_would_be_noticed(span):
    assert not exists(span)
