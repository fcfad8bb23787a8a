"""Quantised models behind real servers, and `octavo bench perplexity`."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo.bench.perplexity import STANDARD_TEXT, cut_windows, measure_perplexity
from octavo.bench.workloads import BenchError
from octavo.cli.main import app
from tests.support.programs import run_octavo


@pytest.fixture(scope="module")
def expected(chat_model):
    """transformers' perplexity over two windows of 32 tokens, each with the tokenizer's BOS."""
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    bos, *ids = AutoTokenizer.from_pretrained(chat_model).encode(STANDARD_TEXT.read_text("utf-8"))
    windows = torch.tensor([[bos, *ids[:31]], [bos, *ids[31:62]]])
    with torch.no_grad():
        return math.exp(model(windows, labels=windows).loss)


def test_perplexity_is_that_of_transformers(chat_server, expected):
    for _ in ("cold", "with the windows in the cache"):
        result = measure_perplexity(None, chat_server.address, None, 32, 2, {})
        assert (result.num_windows, result.num_scored_tokens) == (2, 62)
        assert result.perplexity == pytest.approx(expected, rel=1e-4)


def test_a_quantised_server_reports_its_mode_and_its_cost(chat_model, expected):
    flags = ("--quantization", "int8", "--kv-dtype", "int8", "--device", "cpu", "--json")
    sizes = ("--input-tokens", 32, "--requests", 2, "--text", STANDARD_TEXT)
    result = run_octavo("bench", "perplexity", "--model", chat_model, *flags, *sizes)
    assert result.returncode == 0, result.stderr
    [row] = json.loads(result.stdout)
    assert (row["quantization"], row["kv_dtype"]) == ("W8A16", "int8")
    assert 1e-4 < abs(row["perplexity"] / expected - 1) < 0.05


def test_windows():
    assert cut_windows([5, 6, 7, 8, 9], [], 2) == [[5, 6], [7, 8]]
    assert cut_windows([1, 6, 7, 8], [1], 3) == [[1, 6, 7], [1, 8]]
    assert cut_windows([5, 6, 2], [2], 3) == [[5, 6, 2]]
    assert cut_windows([1, 6, 7], [1], 1) == cut_windows([], [], 4) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["perplexity"], "give --model or --server"),
        (["perplexity", "chat"], "runs alone"),
        (["perplexity", "--model", "m", "--runs", "3"], "--runs has no effect"),
        (["perplexity", "--model", "m", "--text", "absent.txt"], "cannot read absent.txt"),
        (["chat", "--text", "a.txt"], "--text is for"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(BenchError, match=message):
        app(["bench", *arguments], standalone_mode=False)


def test_a_model_with_no_tokenizer_or_a_text_with_no_tokens(plain_server, chat_server, tmp_path):
    with pytest.raises(BenchError, match="needs a tokenizer"):
        measure_perplexity(None, plain_server.address, None, None, None, {})
    (tmp_path / "empty.txt").touch()
    with pytest.raises(BenchError, match="no token to predict"):
        measure_perplexity(None, chat_server.address, tmp_path / "empty.txt", None, None, {})
