"""The Node and C++ examples, which `make clients` builds."""

import subprocess
from pathlib import Path

import pytest

from tests.support.programs import skip_outside_ci

CLIENTS = Path(__file__).parents[2] / "clients"
QUESTION = "Café, 咖啡?"


@pytest.fixture(params=["node", "cpp"])
def run_example(request):
    built, command = {
        "node": (CLIENTS / "node/node_modules", ["node", CLIENTS / "node/stream.js"]),
        "cpp": (CLIENTS / "cpp/build/stream", [CLIENTS / "cpp/build/stream"]),
    }[request.param]
    if not built.exists():
        skip_outside_ci("needs `make clients`")
    return lambda *arguments: subprocess.run(
        [*command, *arguments], capture_output=True, timeout=60
    )


def test_an_example_streams_the_answer(run_example, chat_server, chat_client):
    result = run_example(chat_server.address, QUESTION, "12")
    expected = chat_client.generate([{"role": "user", "content": QUESTION}], max_tokens=12).text
    assert (result.returncode, result.stdout.decode()) == (0, f"{expected}\n(12 tokens)\n")


def test_an_example_reports_a_refusal(run_example, chat_server):
    result = run_example(chat_server.address, QUESTION, "-1")
    assert result.returncode == 1 and result.stderr.startswith(b"error: max_tokens: ")
