"""Reads the arguments that `octavo bench` passes to a benchmark that runs as its own program."""

import argparse
import sys
from collections.abc import Collection


def read_arguments(
    names: Collection[str], words: list[str] | None = None
) -> tuple[list[str], bool]:
    """Returns the names of the cases that `--only` picks, and whether `--json` was given."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", action="append", default=[])
    arguments = parser.parse_args(words)
    for text in arguments.only:
        if not any(text in name for name in names):
            sys.exit(f"error: --only {text!r} is in none of: {'; '.join(names)}")
    chosen = [name for name in names if any(text in name for text in arguments.only or [""])]
    return chosen, arguments.json
