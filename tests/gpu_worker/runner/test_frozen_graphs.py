"""A CUDA graph keeps the launches that it was captured with, so every replay must need the same."""

import pytest
import torch

from gpu_worker.device import cuda_graphs
from gpu_worker.runner import runner
from octavo_api.adapter_format import read_modules
from octavo_api.adapter_pages import lay_out
from scheduler_service.engine import core
from tests.support import parity, vision
from tests.support.causal_types import tiny_causal_model
from tests.support.checkpoints import tiny_model
from tests.support.draft_layers import MTP_MODELS, Mtp
from tests.support.encoders import random_inputs, tiny_encoder_model
from tests.support.graph_stand_in import GraphStandIn
from tests.support.in_process import Engine
from tests.support.served_adapters import make_sample

SMALL = {"max_batch_tokens": 16, "max_batch_size": 2}
PROMPTS = ([3, 4, 5, 6] * 5, [7, 8, 9] * 3)
OPTIONS = {"max_tokens": 4, "ignore_eos": True}


@pytest.fixture
def graphs(monkeypatch):
    """With this, graphs of over two rows leave the head to run eagerly."""
    stand_in = GraphStandIn()
    monkeypatch.setattr(cuda_graphs, "capture", stand_in.capture)
    monkeypatch.setattr(cuda_graphs, "new_pool", lambda: None)
    monkeypatch.setattr(runner, "_MAX_HEAD_ROWS", 2)
    return stand_in


def with_graphs(engine):
    torch.inference_mode()(engine.runner.capture_graphs)()
    return engine


def assert_replays_match(engine, graphs, models):
    """`models` has the reference for each of the prompts."""
    steps = []
    answers = engine.generate_all([(it, OPTIONS) for it in PROMPTS], steps.append)
    rows = [key.rows for key in graphs.replayed if hasattr(key, "rows")]
    assert len(rows) == len(steps) and max(rows) > 2
    for model, prompt, answer in zip(models, PROMPTS, answers, strict=True):
        parity.assert_greedy_match(model, prompt, answer)


def test_one_row_has_an_adapter_for_its_head_and_its_norms(tmp_path, graphs, monkeypatch):
    (model := tiny_model(num_hidden_layers=1)).save_pretrained(tmp_path)
    engine = with_graphs(Engine(tmp_path, adapters=True, **SMALL))
    targets = {"target_modules": ["q_proj", "up_proj", "lm_head"], "modules_to_save": ["norm"]}
    sample, caches = make_sample(tmp_path / "adapter", model, **targets), engine._replica.adapters
    data = memoryview(bytearray(sample.stored(caches.capacity)))
    pages = list(range(lay_out(read_modules(data), caches.capacity).num_pages))
    caches.put(pages, data).result()
    caches.ensure(pages, pages, 0).result()

    def with_adapter(*arguments, encode=core.encode_step):
        step = encode(*arguments)
        for sequence in step.new_sequences:
            if len(sequence.token_ids) == 4 * len(PROMPTS[1]):
                sequence.adapter_slot = 0
        return step

    monkeypatch.setattr(core, "encode_step", with_adapter)
    assert_replays_match(engine, graphs, [model, sample.model])


def test_a_hybrid_model_drafts_with_its_mtp_layer(tmp_path, graphs):
    mtp = Mtp(MTP_MODELS["qwen3_5"](), tmp_path)
    engine = Engine(mtp.folder, speculation="mtp", adaptive_speculation=False, **SMALL)
    assert_replays_match(with_graphs(engine), graphs, [mtp.model] * 2)


def test_a_traced_model_whose_head_is_narrower_than_its_layers(tmp_path, graphs):
    (model := tiny_causal_model("opt", word_embed_proj_dim=16)).save_pretrained(tmp_path)
    assert model.lm_head.in_features < model.config.hidden_size
    assert_replays_match(with_graphs(Engine(tmp_path, **SMALL)), graphs, [model] * 2)


def test_a_graph_that_was_captured_with_no_image_takes_one(tmp_path, graphs):
    reference, steps = vision.tiny_vision_model("qwen3_vl"), []
    engine = with_graphs(vision.start(reference.save(tmp_path), **SMALL))
    chat = vision.chat("Describe ", vision.png(40, 30))
    vision.assert_all_match(reference, engine, [chat], steps.append, max_tokens=2)
    assert len(graphs.replayed) == 2 * len(steps)


def test_an_encoder_runs_each_size_before_it_is_captured(tmp_path, graphs, monkeypatch):
    (model := tiny_encoder_model("roberta")).save_pretrained(tmp_path)
    engine = Engine(tmp_path, adapters=True, max_batch_tokens=128, max_batch_size=2)
    own, sizes = engine.runner._model, {False: set(), True: set()}

    def encode(step, inputs, encode=own.encode):
        sizes[graphs.is_capturing].add(len(step.inputs.token_ids))
        assert sizes[True] <= sizes[False], "cuBLAS may allocate for a new size"
        return encode(step, inputs)

    monkeypatch.setattr(own, "encode", encode)
    (source,) = random_inputs(model, (17,))
    answer = with_graphs(engine).generate(source, embedding=True)
    assert sizes[True] == {64, 128} and len(graphs.replayed) == 1
    expected = model(torch.tensor([source])).last_hidden_state[0].mean(dim=0)
    assert answer.embedding == pytest.approx(expected.tolist(), abs=1e-4)
