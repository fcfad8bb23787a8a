"""Checks that the tool calls which real chat templates write parse back unchanged.

Give it folders of *.jinja files, such as models/templates in a checkout of llama.cpp. It fails if
a template whose format Octavo recognises does not parse back, or if fewer than 25 do.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from pathlib import Path

from octavo_api.reply_formats import parts_of
from octavo_api.v1 import request_pb2, response_pb2
from tests.support.reply_templates import (
    ARGUMENTS,
    CALLS,
    THOUGHT,
    TOOLS,
    ByteVocabulary,
    as_json,
    format_of,
    parse,
    render_reply,
)

MIN_TEMPLATES = 25
# Eight times the text may take this many times as long. Quadratic work would take 64 times.
MAX_GROWTH = 16
VOCABULARY = ByteVocabulary()


def start_of(form, reply):
    """A reply that closes reasoning without opening it follows a prompt that opened it."""
    markers = form.reasoning
    is_open = markers and markers.closing in reply and markers.opening not in reply
    is_open = is_open and not form.calls.framing
    return response_pb2.REASONING_STATE_OPEN if is_open else response_pb2.REASONING_STATE_MAY_OPEN


def problem_with(form, source, calls):
    _, reply = render_reply(source, calls)
    start = start_of(form, reply)
    whole = parse(form, [reply], start)
    try:
        is_same = as_json(whole.calls) == as_json(calls)
    except ValueError:
        is_same = False
    if not is_same:
        return f"{reply!r} gives {whole.calls}"
    markers = {part for it in form.calls.patterns for part in parts_of(it) if len(part) > 4}
    if any(marker in whole.text for marker in markers) or THOUGHT in whole.text:
        return f"markup or reasoning stays in the text: {whole.text!r}"
    splits = [reply, *([reply[:at], reply[at:]] for at in range(len(reply)))]
    if any(parse(form, pieces, start) != whole for pieces in splits):
        return "the result depends on how the text is split"
    return None


def grammar_takes(form, source):
    """Says whether the grammar of a required call allows the call as the template writes it."""
    tools = [{"name": name, "parameters": json.dumps(it)} for name, it in TOOLS.items()]
    calls = request_pb2.ToolCalls(format=form.calls.name, tools=tools, is_required=True)
    matcher = VOCABULARY.compile(request_pb2.Guide(tool_calls=calls))
    reply = render_reply(source, CALLS[:1], reasoning="")[1]
    # The reply also holds the end of its turn, and may hold empty reasoning.
    return any(
        VOCABULARY.accepts(matcher, reply[start:end])
        for start in range(reply.index(CALLS[0][0]) + 1)
        for end in range(len(reply), len(reply) - 60, -1)
        if matcher.validate_tokens(list(reply[start:end].encode()))
        == len(reply[start:end].encode())
    )


def growth(form, source):
    """Returns how many times as long an argument of eight times the length takes to parse."""

    def seconds(count):
        call = CALLS[0][0], ARGUMENTS | {"note": ARGUMENTS["note"] * count}
        _, reply = render_reply(source, [call])
        before = time.process_time()
        parse(form, reply, start_of(form, reply))
        return time.process_time() - before

    return min(seconds(400) for _ in range(2)) / min(seconds(50) for _ in range(2))


def writes_calls(source):
    try:
        return CALLS[0][0] in render_reply(source, CALLS[:1])[1]
    except Exception:  # A template can raise anything.
        return False


def takes_two_calls(source):
    try:
        return render_reply(source, CALLS)[1].count("get") > 1
    except Exception:  # A template can raise anything.
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    paths = sorted(path for it in parser.parse_args().folders for path in it.rglob("*.jinja"))
    sources = {path.read_text("utf-8"): path.stem for path in paths}
    passed, others, failures, worst = defaultdict(list), defaultdict(list), [], 0.0
    for source, name in sources.items():
        if not writes_calls(source):
            others["write no calls"].append(name)
        elif not (form := format_of(source)).calls:
            others["have an unknown format, so tools are refused"].append(name)
        elif problem := problem_with(form, source, CALLS if takes_two_calls(source) else CALLS[:1]):
            failures.append(f"{name} ({form.calls.name}): {problem}")
        elif (ratio := growth(form, source)) > MAX_GROWTH:
            failures.append(f"{name}: 8 times the text took {ratio:.1f} times as long")
        else:
            passed[form.calls.name].append(name)
            worst = max(worst, ratio)
            if not grammar_takes(form, source):
                others["parse back, but spell a call otherwise than the grammar"].append(name)
    for label, names in [*sorted(passed.items()), *others.items()]:
        print(f"{len(names)} {label}: {', '.join(names)}")
    for failure in failures:
        print("FAILED", failure)
    count = sum(map(len, passed.values()))
    print(f"Of {len(sources)} distinct templates, {count} parse back and {len(failures)} fail.")
    print(f"8 times the text took at most {worst:.1f} times as long.")
    return int(bool(failures) or count < MIN_TEMPLATES)


if __name__ == "__main__":
    sys.exit(main())
