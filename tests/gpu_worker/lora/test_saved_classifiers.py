"""The classification heads that adapters bring, from peft's files to a step, against peft."""

import json

import numpy as np
import pytest
from transformers import AutoModelForMaskedLM

from octavo_api.adapter_format import header_size, read_modules
from octavo_api.errors import OctavoError
from scheduler_service.engine import core
from scheduler_service.peft.formats.fit import count_pages
from scheduler_service.peft.formats.sources import converted
from tests.support.adapters import save_peft
from tests.support.checkpoints import tiny_model
from tests.support.classifiers import logits_of, tiny_classifier
from tests.support.encoders import random_inputs, tiny_encoder_model
from tests.support.in_process import Engine

SEQ_CLS = {"task_type": "SEQ_CLS", "target_modules": "all-linear"}


def start_base(folder, kind):
    """Returns an engine on a checkpoint with no head to classify, and a classifier made of it."""
    is_causal = kind == "llama"
    base = tiny_model() if is_causal else tiny_encoder_model(kind, loader=AutoModelForMaskedLM)
    base.save_pretrained(folder)
    # So many labels take several pages.
    model = tiny_classifier(kind, num_labels=500)
    model.load_state_dict(base.state_dict(), strict=False)
    return Engine(folder, adapters=True, peft_optimal_adapter_size=1), model


def stored_bytes(engine, folder):
    files = {path.name: path for path in folder.glob("adapter_*")}
    with converted(files, engine._replica.adapters.capacity, engine._model.vocabulary) as stored:
        stored.write(folder / "stored")
    return (folder / "stored").read_bytes()


@pytest.mark.parametrize("kind", ["roberta", "distilbert", "mpnet", "modernbert", "llama"])
def test_an_adapters_head_gives_pefts_logits(tmp_path, monkeypatch, kind):
    engine, model = start_base(tmp_path / "base", kind)
    adapted = save_peft(tmp_path / "tuned", model, **SEQ_CLS)
    data, caches = stored_bytes(engine, tmp_path / "tuned"), engine._replica.adapters
    manifest = json.loads(data[8 : header_size(data)])["__metadata__"]["octavo_adapter"]
    assert json.loads(manifest)["version"] == 5
    pages = list(range(count_pages(read_modules(data), caches.capacity)))
    caches.put(pages, memoryview(bytearray(data))).result()
    caches.ensure(pages, pages[::-1], 0).result()

    def with_adapter(*arguments, encode=core.encode_step):
        step = encode(*arguments)
        for sequence in step.new_sequences:
            sequence.adapter_slot = 0
        return step

    monkeypatch.setattr(core, "encode_step", with_adapter)
    sources = random_inputs(model, (1, 17, 40))
    answers = engine.generate_all([(it, {"scores": True, "raw_scores": True}) for it in sources])
    np.testing.assert_allclose(
        [it.scores for it in answers], logits_of(adapted, sources), atol=1e-4
    )


def test_a_head_is_refused_if_it_is_incomplete_or_for_another_task(tmp_path):
    engine, model = start_base(tmp_path / "base", "bert")
    # The base has no pooler, and peft does not save the one that transformers made up.
    save_peft(tmp_path / "tuned", model, **SEQ_CLS)
    with pytest.raises(OctavoError, match=r"pooler\.dense\.weight: is missing.*modules_to_save"):
        stored_bytes(engine, tmp_path / "tuned")
    save_peft(tmp_path / "tuned", model, task_type="TOKEN_CLS", target_modules=["query"])
    with pytest.raises(OctavoError, match="classifier"):
        stored_bytes(engine, tmp_path / "tuned")
