"""docs/models.md, against the registry and against transformers."""

import re
from importlib import import_module

import pytest
from transformers import AutoConfig

from gpu_worker import models
from gpu_worker.models.registry import families
from tests.docs import models_table
from tests.support import parity
from tests.support.checkpoints import tiny_model
from tests.support.in_process import Engine

PAGE = models_table.PAGE.read_text()


def test_the_table_is_what_the_code_gives():
    assert models_table.current_page() == PAGE, "run `make models-table`"


@pytest.mark.parametrize("model_type", models_table.PUBLISHED)
def test_the_tables_published_weights_are_of_their_row_and_in_their_test(model_type):
    name, path = models_table.PUBLISHED[model_type]
    assert AutoConfig.from_pretrained(name).model_type == model_type
    test = import_module(f"tests.{path.removesuffix('.py').replace('/', '.')}")
    assert name in [value for value in vars(test).values() if isinstance(value, str)]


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
