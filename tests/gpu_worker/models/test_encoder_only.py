"""BERT and its kin against transformers and sentence-transformers."""

import json
import shutil
from itertools import cycle

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForMaskedLM, AutoTokenizer

from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from tests.support.encoders import random_inputs, tiny_encoder_model
from tests.support.in_process import Engine

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BOTH = {"encoder_output": True, "embedding": True}
LENGTHS = (1, 5, 16, 17, 33, 64, 2, 9, 40)


@pytest.mark.parametrize(
    "kind", ["bert", "roberta", "xmod", "xmod-pre-norm", "distilbert", "mpnet", "modernbert"]
)
def test_hidden_states_and_their_mean_in_a_batch_of_mixed_languages(tmp_path, kind, caplog):
    model = tiny_encoder_model(kind)
    model.save_pretrained(tmp_path)
    engine = Engine(tmp_path, tokens_per_block=4, max_batch_tokens=64, max_batch_size=6)
    assert "no use for" not in caplog.text
    sources, steps = random_inputs(model, LENGTHS), []
    sources[2][3] = 1  # RoBERTa's positions pass over its padding token.
    languages = cycle([(0, 0), ("fr_XX", 2), (1, 1)] if "xmod" in kind else [(None, None)])
    cases = list(zip(sources, languages, strict=False))
    answers = engine.generate_all(
        [(source, BOTH | {"language_adapter": asked}) for source, (asked, _) in cases],
        lambda step: steps.append(list(step.encodings.values())),
    )
    assert max(map(sum, steps)) <= 64 and max(map(len, steps)) >= 4
    for (source, (_, language)), answer in zip(cases, answers, strict=True):
        extra = {} if language is None else {"lang_ids": torch.tensor([language])}
        expected = model(torch.tensor([source]), **extra).last_hidden_state[0].detach()
        np.testing.assert_allclose(answer.encoder_output, expected, atol=1e-4)
        np.testing.assert_allclose(answer.embedding, expected.mean(dim=0), atol=1e-4)
        assert not answer.token_ids and answer.usage.num_encoder_tokens == len(source)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "mpnet", "modernbert"])
def test_a_file_with_a_training_head_loads_without_a_warning(tmp_path, caplog, kind):
    model = tiny_encoder_model(kind, loader=AutoModelForMaskedLM)
    model.save_pretrained(tmp_path)
    answer = Engine(tmp_path).generate([5, 6, 7], encoder_output=True)
    expected = model.base_model(torch.tensor([[5, 6, 7]])).last_hidden_state[0].detach()
    np.testing.assert_allclose(answer.encoder_output, expected, atol=1e-4)
    assert "no use for" not in caplog.text


def test_an_overflow_fails_only_its_own_request(tmp_path):
    model = tiny_encoder_model("bert")
    model.embeddings.word_embeddings.weight.data[7] = torch.inf
    model.save_pretrained(tmp_path)
    engine, options = Engine(tmp_path), {"embedding": True}
    with pytest.raises(OctavoError, match="overflowed or was NaN"):
        engine.generate([5, 7], **options)
    clean, bad = engine.generate_all([([5, 6], options), ([7, 8], options)], raises=False)
    assert np.isfinite(clean.embedding).all() and isinstance(bad, OctavoError)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Saved by sentence-transformers, with every pooling mode and a projection."""
    plain, folder = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("pooled")
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    tokenizer.save_pretrained(plain)
    tiny_encoder_model("bert", vocab_size=len(tokenizer)).save_pretrained(plain)
    modes = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
    stages = [
        modules.Transformer(str(plain), max_seq_length=100),
        modules.Pooling(48, pooling_mode=modes),
        modules.Dense(6 * 48, 20),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=stages, device="cpu").save(str(folder), create_model_card=False)
    return folder


def test_a_folders_own_pooling_matches_sentence_transformers(folder):
    library, engine = SentenceTransformer(str(folder), device="cpu"), Engine(folder)
    texts = ["a", "An octavo has eight leaves.", "folded three times " * 20]
    answers = engine.generate_all(
        [(library.tokenizer.encode(text), {"embedding": True}) for text in texts]
    )
    np.testing.assert_allclose([it.embedding for it in answers], library.encode(texts), atol=1e-5)
    assert engine.runner.limits.max_encoder_tokens == 100


def test_other_pooling_makes_another_model(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    listed = json.loads((folder / "modules.json").read_text())
    same = Engine(tmp_path)._replica.info.model_digest
    (tmp_path / "modules.json").write_text(json.dumps(listed[:-1]))
    assert Engine(folder)._replica.info.model_digest == same
    assert Engine(tmp_path)._replica.info.model_digest != same


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("modules.json", lambda it: it[::-1], "must start with the model itself"),
        ("modules.json", lambda it: [*it, {"type": "x.LSTM"}], "modules.json: type = 'x.LSTM'"),
        ("1_Pooling/config.json", lambda it: {"pooling_mode": "median"}, "pooling_mode = 'median'"),
        (
            "config_sentence_transformers.json",
            lambda it: it | {"default_prompt_name": "absent"},
            "default_prompt_name",
        ),
    ],
)
def test_pooling_that_cannot_be_followed_is_refused(folder, name, edit, message):
    original = (folder / name).read_text()
    (folder / name).write_text(json.dumps(edit(json.loads(original))))
    try:
        with pytest.raises(StartupError, match=message):
            Engine(folder)
    finally:
        (folder / name).write_text(original)
