"""The Node and C++ examples."""

import pytest

from tests.support.examples import LANGUAGES, run_example

QUESTION = "Café, 咖啡?"

pytestmark = pytest.mark.parametrize("language", LANGUAGES)


def test_an_example_streams_the_answer(language, chat_server, chat_client):
    result = run_example(language, chat_server.address, QUESTION, "12")
    expected = chat_client.generate([{"role": "user", "content": QUESTION}], max_tokens=12).text
    assert (result.returncode, result.stdout.decode()) == (0, f"{expected}\n(12 tokens)\n")


def test_an_example_reports_a_refusal(language, chat_server):
    result = run_example(language, chat_server.address, QUESTION, "-1")
    assert result.returncode == 1 and result.stderr.startswith(b"error: max_tokens: ")
