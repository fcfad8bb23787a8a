"""Real encoder-decoder weights against transformers, through the services."""

import os
from itertools import product

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.modeling_outputs import BaseModelOutput

from octavo import Client
from tests.support import parity
from tests.support.encoders import assert_decoder_match
from tests.support.programs import start_local_server
from tests.support.serving import (
    gathering,
    generate_all,
    generate_each,
    wait_until_idle,
    worker_status,
)

T5 = "google-t5/t5-small"
GREETING = "translate English to German: Good morning, my friend."


def load(name):
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype="float32")
    return model, AutoTokenizer.from_pretrained(name)


def check_parity(server, model, tokenizer, start_ids):
    """Each input is short enough for all to start together, and their outputs then do not fit."""
    address, token_ids = server.address, parity.text_prompts(tokenizer)[-1]
    texts = [
        f"summarize: {tokenizer.decode(token_ids[i:][:n])}" for i, n in enumerate(range(2, 18, 2))
    ]
    before = worker_status(address)
    options = {"max_tokens": 30, "ignore_eos": True, "logprobs": True}
    with gathering(server, len(texts)):
        answers = generate_all(address, texts, **options)
    after = worker_status(address)
    assert after.num_preemptions > before.num_preemptions
    assert after.num_steps - before.num_steps < 3 * 30
    for text, answer in zip(texts, answers, strict=True):
        source = tokenizer.encode(text)
        assert_decoder_match(model, source, start_ids, answer, len(tokenizer))
        assert answer.usage.num_encoder_tokens == len(source)
    wait_until_idle(address)


@pytest.fixture(scope="module")
def t5():
    return load(T5)


@pytest.fixture(scope="module")
def server():
    with start_local_server(T5, kv_blocks=48, tokens_per_block=4, adapters=False) as server:
        yield server


def test_t5_batched_and_preempted(server, t5):
    check_parity(server, *t5, [0])


@pytest.mark.parametrize(
    ("name", "start_ids"),
    [
        ("google/flan-t5-small", [0]),
        pytest.param(
            "facebook/bart-large-cnn",
            [2, 0],
            marks=pytest.mark.skipif(not os.getenv("LARGE_MODELS"), reason="set LARGE_MODELS=1"),
        ),
    ],
)
def test_other_weights_batched_and_preempted(name, start_ids, capfd):
    with start_local_server(name, kv_blocks=48, tokens_per_block=4, adapters=False) as server:
        check_parity(server, *load(name), start_ids)
    assert "no use for" not in capfd.readouterr().err


def test_streamed_pieces_join_to_the_whole_decode(server, t5):
    model, tokenizer = t5
    expected = model.generate(**tokenizer(GREETING, return_tensors="pt"), max_new_tokens=20)[0]
    with Client(server.address) as client:
        pieces = list(client.stream(GREETING, max_tokens=20))
    assert [i for piece in pieces for i in piece.token_ids] == expected[1:].tolist()
    text = "".join(piece.text for piece in pieces)
    assert text == tokenizer.decode(expected, skip_special_tokens=True)
    assert text.startswith("Guten Morgen, ") and pieces[-1].finish_reason == "end_id"


def test_a_decoder_prompt_is_continued(server, t5):
    with Client(server.address) as client:
        answer = client.generate("Guten Morgen,", encoder_prompt=GREETING, max_tokens=20)
    assert answer.text == " mein Freund."


def test_beams_and_scores_are_transformers(server, t5):
    model, tokenizer = t5
    source = [*tokenizer.encode("summarize:")[:-1], *parity.text_prompts(tokenizer)[-1][:37], 1]
    assert len(source) == 40
    cases = list(product(({}, {1: 6.0}), (4, 10), (0.0, 1.0, 2.0)))
    answers = generate_each(
        server.address,
        [
            (source, {"beam_width": n, "length_penalty": p, "logit_bias": bias, "max_tokens": 12})
            for bias, n, p in cases
        ],
    )
    wait_until_idle(server.address)
    with torch.inference_mode():
        encoded = model.encoder(torch.tensor([source])).last_hidden_state
    lengths = set()
    for (bias, width, power), answer in zip(cases, answers, strict=True):
        expected = model.generate(
            encoder_outputs=BaseModelOutput(encoded),
            max_new_tokens=12,
            num_beams=width,
            num_return_sequences=width,
            length_penalty=power,
            early_stopping=True,
            sequence_bias=[[[1], bias[1]]] if bias else None,
            output_scores=True,
            return_dict_in_generate=True,
        )
        for beam, ids in zip(answer.sequences, expected.sequences[:, 1:].tolist(), strict=True):
            assert beam.token_ids == (ids[: ids.index(1) + 1] if 1 in ids else ids)
            lengths.add(len(beam.token_ids))
        scores = [beam.beam_score for beam in answer.sequences]
        assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)
    assert len(lengths) > 2
