"""A service's log, when libraries print and clients choose what is quoted."""

import json
import os
import subprocess
import sys

from octavo_api.runtime import process

SERVICE = r"""
import logging, os, sys, warnings
from octavo_api.runtime.process import announce_ready, run_service

async def serve(values):
    from tqdm import tqdm

    logging.getLogger("octavo_api").info("no adapter %s", "a\x1b[2J\n12:00:00 worker: forged")
    announce_ready("here:1")
    if values["log_format"] == "json":
        list(tqdm(range(3)))
        warnings.warn("a warning")
        print("from Python", file=sys.stderr)
        os.write(1, b"from a library\n")
        os.write(2, b"last \xff words")
    os.kill(os.getpid(), 9)

run_service("example", "worker", serve)
"""


def run(log_format):
    variables = process.environment({"log_format": log_format}, is_supervised=False)
    command = [sys.executable, "-c", SERVICE]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_every_line_is_json_up_to_the_last_words_of_a_crash():
    result = run("json")
    assert json.loads(result.stdout)["message"] == "ready here:1"
    quoted, warning, *printed = (json.loads(it)["message"] for it in result.stderr.splitlines())
    assert quoted.startswith("no adapter a\x1b[2J\n") and "a warning" in warning
    assert printed == ["from Python", "from a library", r"last \xff words"]


def test_quoted_text_neither_controls_a_terminal_nor_forges_an_entry():
    result = run("text")
    assert result.stdout == "ready here:1\n"
    assert result.stderr.endswith(" worker: no adapter a\\x1b[2J\n  12:00:00 worker: forged\n")
