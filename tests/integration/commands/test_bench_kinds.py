"""`octavo bench kinds` needs a GPU, so its parts run here on shrunken shapes."""

import asyncio

import pytest
from transformers import AutoConfig

from gpu_worker.loading.config import Config
from gpu_worker.models.registry import read_spec
from octavo.bench.kinds import __main__ as kinds
from octavo.bench.kinds import shapes


@pytest.mark.parametrize("name", [name for name, it in shapes.SHAPES.items() if it.config])
def test_each_shape_can_be_served(name):
    config = AutoConfig.for_model(**shapes.SHAPES[name].config)
    assert read_spec(Config(config.to_dict()))[1].hidden_size >= 1024


def test_both_sides_generate_every_token(monkeypatch):
    whole = shapes.SHAPES["whisper-medium"]
    sizes = {"d_model": 32, "max_source_positions": 20, "vocab_size": 300}
    sizes |= dict.fromkeys(("decoder_start_token_id", "pad_token_id"), 1) | shapes._stacks(1, 2, 32)
    monkeypatch.setitem(shapes.SHAPES, "tiny", whole._replace(config=whole.config | sizes))
    monkeypatch.setattr(shapes, "NUM_REQUESTS", 3)
    with asyncio.Runner() as runner:
        figures = kinds.measure("tiny", "cpu", runner)
    assert figures.device == "CPU" and figures.rate > 0 and figures.transformers_rate > 0
