"""Steps that are padded to CUDA graphs' shapes. Here a replay calls the captured function."""

from functools import partial

import numpy as np
import pytest
import torch

from gpu_worker.batch.inputs import InputBuilder
from gpu_worker.device import cuda_graphs
from tests.support import parity, vision
from tests.support.checkpoints import TINY, tiny_model
from tests.support.classifiers import logits_of, tiny_classifier
from tests.support.encoders import (
    as_option,
    assert_decoder_match,
    random_inputs,
    tiny_encoder_model,
)
from tests.support.in_process import Engine
from tests.support.serving import random_prompts


@pytest.fixture
def replayed(monkeypatch):
    """Lists the keys of the graphs that have been replayed."""
    keys = []

    def replay(key, function):
        keys.append(key)
        return function()

    def capture(functions, *_):
        return {key: partial(replay, key, function) for key, function in functions.items()}

    monkeypatch.setattr(cuda_graphs, "capture", capture)
    monkeypatch.setattr(cuda_graphs, "new_pool", lambda: None)
    return keys


def with_graphs(engine):
    assert torch.inference_mode()(engine.runner.capture_graphs)() > 0
    return engine


def test_a_large_step_with_few_rows_or_many_replays_a_graph(tmp_path, replayed):
    model = tiny_model(num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    sizes = {"max_batch_size": 300, "max_batch_tokens": 2600, "kv_blocks": 1000}
    engine = with_graphs(Engine(tmp_path, **sizes))
    for lengths in ([220] * 10, [1] * 270):
        prompts, steps = random_prompts(lengths, TINY["vocab_size"]), []
        replayed.clear()
        options = {"max_tokens": 2, "ignore_eos": True}
        completions = engine.generate_all([(it, options) for it in prompts], steps.append)
        assert len(replayed) == 2 * len(steps) and replayed[0].rows > 256
        for prompt, completion in zip(prompts[::9], completions[::9], strict=True):
            parity.assert_greedy_match(model, prompt, completion)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_steps_with_and_without_images_share_graphs(tmp_path, replayed, name):
    reference, steps = vision.tiny_vision_model(name), []
    engine = with_graphs(vision.start(reference.save(tmp_path), max_batch_tokens=40))
    chats = [
        vision.chat("Compare ", vision.png(70, 50, 1), " with ", vision.png(33, 64, 5)),
        vision.chat("No picture at all, but more tokens than one step holds."),
    ]
    for chat in chats:
        vision.assert_all_match(reference, engine, [chat], steps.append, max_tokens=3)
    assert len(replayed) == 2 * len(steps)


def test_an_encoders_padding_changes_no_embedding(tmp_path, replayed):
    model = tiny_encoder_model("roberta")
    model.save_pretrained(tmp_path)
    engine = with_graphs(Engine(tmp_path))
    for lengths in ((64, 33, 40), (1, 17)):
        sources = random_inputs(model, lengths)
        answers = engine.generate_all([(it, {"embedding": True}) for it in sources])
        assert replayed.pop().tokens > sum(lengths)
        for source, answer in zip(sources, answers, strict=True):
            expected = model(torch.tensor([source])).last_hidden_state[0].detach().mean(dim=0)
            np.testing.assert_allclose(answer.embedding, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "modernbert"])
def test_a_classifier_replays_graphs(tmp_path, replayed, kind):
    (model := tiny_classifier(kind, pad_token_id=0)).save_pretrained(tmp_path)
    engine, sources = with_graphs(Engine(tmp_path)), random_inputs(model, (1, 33, 40))
    answers = engine.generate_all([(it, {"scores": True, "raw_scores": True}) for it in sources])
    assert replayed[0].tokens > sum(map(len, sources))
    np.testing.assert_allclose([it.scores for it in answers], logits_of(model, sources), atol=1e-4)


@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_a_replayed_encoder_writes_its_decoders_keys(tmp_path, replayed, kind):
    model, steps = tiny_encoder_model(kind), []
    model.save_pretrained(tmp_path)
    engine = with_graphs(Engine(tmp_path, max_batch_tokens=128, max_batch_size=8))
    prompt, sources = [model.config.decoder_start_token_id], random_inputs(model, (17, 33))
    options = {"max_tokens": 3, "ignore_eos": True}
    answers = engine.generate_all(
        [(prompt, options | as_option(it)) for it in sources], steps.append
    )
    assert len(replayed) == 2 * len(steps) + 1
    for source, answer in zip(sources, answers, strict=True):
        assert_decoder_match(model, source, prompt, answer)


def test_steady_decodes_upload_their_rows_now_and_then(tmp_path, monkeypatch):
    model, uploads = tiny_model(num_hidden_layers=1), []
    model.save_pretrained(tmp_path)
    engine, write = Engine(tmp_path), InputBuilder.write
    monkeypatch.setattr(InputBuilder, "write", lambda *it: uploads.append(write(*it)))
    prompts = random_prompts([3, 50], TINY["vocab_size"])
    options = [{"max_tokens": count, "ignore_eos": True} for count in (150, 20)]
    completions = engine.generate_all(zip(prompts, options, strict=True))
    assert 4 < len(uploads) < 10
    for prompt, completion in zip(prompts, completions, strict=True):
        parity.assert_greedy_match(model, prompt, completion)
