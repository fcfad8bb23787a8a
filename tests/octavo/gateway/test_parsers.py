"""However a text is cut into pieces, its reasoning and its calls come out the same."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.gateway.parsers.reasoning import ReasoningSplitter, ReasoningState
from octavo.gateway.parsers.tool_calls import CallFinder

CALL = '{"name": "f", "arguments": {"a": "}\\""}}'
FOUND = ("f", '{"a": "}\\""}')
FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<", "</", "<tool", CALL),
    *('{"name": ', '"f"', ', "arguments": ', "{", "}", "[", "]", ";", '"', "\\", " ", "\n", "x"),
]


def find(pieces, is_tagged):
    finder, text, calls = CallFinder({"f"}, is_tagged), "", []
    for index, piece in enumerate(pieces, 1):
        new_text, new_calls = finder.feed(piece, index == len(pieces))
        text += new_text
        for call in new_calls:
            if call.name:
                calls.append((call.name, ""))
            assert call.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + call.arguments)
    return text, calls


def split(pieces, place):
    splitter = ReasoningSplitter(place)
    parts = [splitter.feed(piece, index == len(pieces)) for index, piece in enumerate(pieces, 1)]
    return tuple(map("".join, zip(*parts, strict=True)))


@pytest.mark.parametrize(
    ("text", "rest", "calls"),
    [
        (f"<tool_call>{CALL}</tool_call>", "", [FOUND]),
        (f"A\n<tool_call>\n{CALL}\n</tool_call>\nB", "A\nB", [FOUND]),
        (f"<tool_call>{CALL}", "", [FOUND]),
        (f"<<tool_call>{CALL}</tool_c", "<", [FOUND]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call>', "", [("g", '{"a": 1}')]),
        ('<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        ('<tool_call>{"name": "f", "arguments": {"a', "", [("f", '{"a')]),
        (f"<tool_call>{CALL[:-1]}</tool_call><tool_call>{CALL}</tool_call>.", ".", [FOUND] * 2),
        (f'<tool_call>{{"name": <tool_call>{CALL}', '<tool_call>{"name": ', [FOUND]),
        ("<tool_call>not JSON</tool_call>", None, []),
        ('<tool_call>{"name": 1}</tool_call>', None, []),
        ('<tool_call>{"name": "\\ud800"}', None, []),
        ("a < b <tool", None, []),
        (CALL, None, []),
    ],
)
def test_tagged_calls(text, rest, calls):
    assert find([text], True) == find(text, True) == (text if rest is None else rest, calls)


@pytest.mark.parametrize(
    ("text", "rest", "calls"),
    [
        (CALL, "", [FOUND]),
        (f" [{CALL}, {CALL}]\n", "", [FOUND, FOUND]),
        ('{"type": "function", "name": "f", "parameters": {}}', "", [("f", "{}")]),
        ('{"name": "other", "parameters": {}}', None, []),
        ('{"name": "f", "age": 3}', None, []),
        ('{"name": "f"}', None, []),
        ("[1, 2]", None, []),
        (f"Say {CALL}", None, []),
    ],
)
def test_bare_calls(text, rest, calls):
    assert find([text], False) == find(text, False) == (text if rest is None else rest, calls)


@pytest.mark.parametrize(
    ("place", "text", "parts"),
    [
        (ReasoningState.BEFORE, "\n<think> a </b </think>\n\nc <think>", ("a </b", "c <think>")),
        (ReasoningState.BEFORE, "<think>\n\n</think>\n\nc", ("", "c")),
        (ReasoningState.BEFORE, "<think>a</thi", ("a</thi", "")),
        (ReasoningState.BEFORE, " <thin", ("", " <thin")),
        (ReasoningState.BEFORE, "a</think>b", ("", "a</think>b")),
        (ReasoningState.INSIDE, "a</think>b", ("a", "b")),
        (ReasoningState.ANSWER, "<think>a", ("", "<think>a")),
    ],
)
def test_reasoning(place, text, parts):
    assert split([text], place) == split(text, place) == parts


@settings(max_examples=300, database=None, deadline=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=12), st.sampled_from(ReasoningState)
)
def test_cuts_change_nothing_and_no_text_is_lost(pieces, place):
    text = "".join(pieces)
    assert split([text], place) == split(pieces, place) == split(text, place)
    for is_tagged in (True, False):
        rest, calls = find([text], is_tagged)
        assert find(pieces, is_tagged) == find(text, is_tagged) == (rest, calls)
        assert calls or rest == text


def count_characters_read(parse, num_pieces):
    """Counts the length of every string that one of its own methods is called on."""
    total = 0

    def note(frame, event, function):
        nonlocal total
        if event == "c_call" and isinstance(text := getattr(function, "__self__", None), str):
            total += 1 + len(text)

    sys.setprofile(note)
    try:
        parse(num_pieces)
    finally:
        sys.setprofile(None)
    return total


@pytest.mark.parametrize(
    "parse",
    [
        lambda count: find(["    "] * count, True),
        lambda count: find(["<tool_call>", *["\n   "] * count], True),
        lambda count: find(['<tool_call>{"arguments": {"a": "', *["text"] * count], True),
        lambda count: find(["    "] * count, False),
        lambda count: split(["    "] * count, ReasoningState.BEFORE),
        lambda count: split(["a", *["    "] * count], ReasoningState.INSIDE),
    ],
    ids=["tagged", "after a tag", "inside a call", "bare", "before reasoning", "inside reasoning"],
)
def test_a_long_run_of_held_text_costs_linear_work(parse):
    assert count_characters_read(parse, 2000) < 2.2 * count_characters_read(parse, 1000)
