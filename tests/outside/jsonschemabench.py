"""Compares the JSON schemas that Octavo compiles with those that llguidance compiles alone.

Give it a checkout of https://github.com/guidance-ai/jsonschemabench. It fails if Octavo compiles
under 97% as many schemas, or accepts an instance that the benchmark marks as invalid.
"""

import argparse
import json
import random
import sys
from collections import Counter
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from gpu_worker.guided.errors import GuideError
from gpu_worker.guided.lark import to_lark
from gpu_worker.guided.trial import build_parser, check_start_of_json
from octavo_api.v1.request_pb2 import Guide

# Each byte is a token, so no model is needed.
TOKENIZER = LLTokenizer("byte")


def our_parser(schema):
    lark = to_lark(Guide(json_schema=json.dumps(schema)), {})
    check_start_of_json(build_parser(TOKENIZER, lark), TOKENIZER)
    return build_parser(TOKENIZER, lark)


def their_parser(schema):
    parser = LLMatcher(TOKENIZER, LLMatcher.grammar_from_json_schema(schema), log_level=0)
    if parser.is_error():
        raise GuideError(parser.get_error())
    return parser


def accepts(parser, instance):
    parser = parser.deep_copy()
    text = json.dumps(instance, ensure_ascii=False).encode(errors="surrogatepass")
    # Computing a mask for each token, as a server does, also renews the parser's budget of work.
    is_taken = all(parser.compute_bitmask() and parser.consume_token(byte) for byte in text)
    return is_taken and parser.is_accepting()


def score(paths, make_parser, is_verbose):
    counts = Counter()
    for path in paths:
        case = json.loads(path.read_text())
        try:
            parser = make_parser(case["schema"])
        except GuideError as error:
            if is_verbose:
                print(f"{path.name}: {str(error).splitlines()[0]}")
            continue
        counts["compiled"] += 1
        for test in case.get("tests", []):
            kind = "valid" if test["valid"] else "invalid"
            is_accepted = accepts(parser, test["data"])
            counts[kind] += 1
            counts[f"{kind} accepted"] += is_accepted
            if is_verbose and is_accepted != test["valid"]:
                print(f"{path.name}: wrong about an instance that is {kind}")
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="list refusals and disagreements")
    options = parser.parse_args()
    paths = sorted((options.checkout / "maskbench" / "data").glob("*.json"))
    if len(paths) < options.count:
        parser.error(f"{options.checkout}/maskbench/data holds only {len(paths)} schemas")
    paths = random.Random(options.seed).sample(paths, options.count)
    ours, theirs = score(paths, our_parser, options.verbose), score(paths, their_parser, False)
    for name, counts in (("Octavo", ours), ("llguidance", theirs)):
        print(
            f"{name}: compiled {counts['compiled']} of {len(paths)} schemas, and accepted "
            f"{counts['valid accepted']} of {counts['valid']} valid and "
            f"{counts['invalid accepted']} of {counts['invalid']} invalid instances"
        )
    sys.exit(ours["compiled"] < 0.97 * theirs["compiled"] or ours["invalid accepted"] > 0)


if __name__ == "__main__":
    main()
