"""docs/models.md, against the registry and against transformers."""

import re
from pathlib import Path

import pytest
from transformers import AutoConfig

from gpu_worker import models
from gpu_worker.loading.config import Config
from gpu_worker.models.features import Feature
from gpu_worker.models.registry import families
from tests.support import parity
from tests.support.checkpoints import tiny_model
from tests.support.in_process import Engine

PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text()
COLUMNS = {
    "TP": Feature.TENSOR_PARALLELISM,
    "PP": Feature.PIPELINE_PARALLELISM,
    "Quantised KV": Feature.QUANTIZED_KV,
    "Windows": Feature.WINDOWS,
    "Weight streaming": Feature.WEIGHT_STREAMING,
    "KV offloading": Feature.KV_OFFLOADING,
    "Cascade attention": Feature.CASCADE_ATTENTION,
    "Speculative decoding": Feature.SPECULATION,
}
# Where transformers' defaults make no model.
MENDS = {
    "idefics3": {"image_token_id": 5, "scale_factor": 1},
    "smolvlm": {"image_token_id": 5, "scale_factor": 1},
    "qwen2_vl": {"vision_config": {"hidden_size": 8192}},
    "deepseek_v2": {"num_experts_per_tok": 6},
}
HEADER, _, *LINES = (
    [cell.strip() for cell in line.split("|")[1:-1]]
    for line in next(
        it for it in PAGE.split("\n\n") if it.startswith("| `model_type`")
    ).splitlines()
)
ROWS = {
    model_type: dict(zip(HEADER[2:], cells[2:], strict=True))
    for cells in LINES
    for model_type in re.findall(r"`([\w-]+)`", cells[0])
}


def test_the_table_has_every_architecture():
    assert sorted(ROWS) == sorted(families())


@pytest.mark.parametrize("model_type", ROWS)
def test_the_table_has_each_ones_features(model_type):
    values = AutoConfig.for_model(model_type, **MENDS.get(model_type, {})).to_dict()
    spec = families()[model_type].read_spec(Config(values))
    expected = {name: "yes" if spec.supports(it) else "" for name, it in COLUMNS.items()}
    if spec.supports(Feature.SPECULATION) and not spec.supports(Feature.DRAFT_TREES):
        expected["Speculative decoding"] = "chains"
    assert ROWS[model_type] == expected


def test_the_example_file_adds_an_architecture(tmp_path, monkeypatch):
    (tmp_path / "ernie.py").write_text(re.findall(r"```python\n(.*?)```", PAGE, re.S)[-1])
    model = tiny_model("ernie4_5")
    model.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    families.cache_clear()
    try:
        engine = Engine(tmp_path / "model")
    finally:
        families.cache_clear()
    prompt = list(range(10, 40))
    parity.assert_greedy_match(model, prompt, engine.generate(prompt, max_tokens=8))
