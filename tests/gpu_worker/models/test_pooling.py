"""Classification heads, and causal models' embeddings and scores, against the libraries' own."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoTokenizer, BartForConditionalGeneration
from transformers import AutoModelForSequenceClassification as Classifier

from octavo.client.request import build_prompt
from octavo_api.runtime.process import StartupError
from octavo_api.v1.request_pb2 import Prompt
from tests.support.checkpoints import SMOL, save_tiny, tiny_model
from tests.support.classifiers import logits_of, tiny_classifier
from tests.support.encoders import random_inputs, tiny_encoder_model
from tests.support.in_process import Engine

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MPNET = "sentence-transformers/all-mpnet-base-v2"
LENGTHS = (1, 5, 16, 17, 33, 64, 2)
TEXTS = ["a", "An octavo has eight leaves.", "Grüße, 書 🦊", "folded three times " * 20]
# Like Qwen3-Reranker's, it picks its messages by role.
RERANK_TEMPLATE = (
    "{% macro text(role) %}"
    "{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first }}"
    "{% endmacro %}<|im_start|>user\n<Instruct>: {{ text('system') }}\n<Query>: {{ text('query') }}"
    "\n<Document>: {{ text('document') }}<|im_end|>\n<|im_start|>assistant\n\n"
)


def batch_of(prompts):
    return Prompt(
        batch={"prompts": [it if type(it) is Prompt else build_prompt(it) for it in prompts]}
    )


def pairs_of(query, documents):
    return batch_of(Prompt(pair={"first": query, "second": it}) for it in documents)


def assert_close(ours, theirs):
    np.testing.assert_allclose(np.reshape(ours, np.shape(theirs)), theirs, atol=1e-4)


@pytest.mark.parametrize(
    "kind",
    ["bert", "roberta", "distilbert", "mpnet", "modernbert", "modernbert-biased", "llama", "gpt2"],
)
def test_a_classification_head_gives_transformers_logits(tmp_path, kind, caplog):
    model = tiny_classifier(kind, num_labels=3, pad_token_id=1)
    model.save_pretrained(tmp_path)
    sources = random_inputs(model, LENGTHS)
    sources[2][-2:] = [1, 1]  # A causal model's head passes over padding at the end.
    expected = logits_of(model, sources)
    # A causal model's longer prompts take several steps.
    engine = Engine(tmp_path, max_batch_tokens=24 if hasattr(model, "score") else 64)
    assert "no use for" not in caplog.text
    raw, soft = engine.generate_all(
        [(batch_of(sources), {"scores": True, "raw_scores": it}) for it in (True, False)]
    )
    assert_close(raw.scores, expected)
    assert_close(soft.scores, expected.softmax(dim=1))
    assert not raw.token_ids


@pytest.mark.parametrize(
    ("config", "activate"),
    [
        ({"num_labels": 1}, torch.sigmoid),
        ({"num_labels": 1, "problem_type": "regression"}, lambda x: x),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, torch.sigmoid),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, torch.tanh),
    ],
)
def test_the_config_decides_the_activation(tmp_path, config, activate):
    (model := tiny_classifier("bert", **config)).save_pretrained(tmp_path)
    answer = Engine(tmp_path).generate([5, 6, 7], scores=True)
    assert_close(answer.scores, activate(logits_of(model, [[5, 6, 7]])))


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    """Its head is not tied, so a folder that is saved without the head has none."""
    folder = tmp_path_factory.mktemp("causal")
    save_tiny(folder, "qwen3", SMOL, tie_word_embeddings=False)
    (folder / "chat_template.jinja").unlink()
    return folder


@pytest.mark.parametrize(
    "modes", [("lasttoken",), ("mean", "cls", "max", "weightedmean", "mean_sqrt_len_tokens")]
)
def test_a_causal_folders_modules_and_prompts_are_followed(causal, tmp_path, modes, caplog):
    stages = [
        modules.Transformer(str(causal), max_seq_length=50),
        modules.Pooling(48, pooling_mode=modes),
        modules.Dense(48 * len(modes), 20),
        modules.Normalize(),
    ]
    prompts = {"query": "Find: ", "document": "The text is "}
    library = SentenceTransformer(
        modules=stages, prompts=prompts, default_prompt_name="document", truncate_dim=16
    ).cpu()
    library.save(str(tmp_path), create_model_card=False)
    config = json.loads((tmp_path / "config.json").read_text())
    config["architectures"] = ["Qwen3ForCausalLM"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    library = SentenceTransformer(str(tmp_path), device="cpu")
    engine = Engine(tmp_path, has_tokenizer=True, max_batch_tokens=24, tokens_per_block=4)
    assert "no use for" not in caplog.text
    for ours, theirs in (
        ({}, {}),
        ({}, {}),  # The second time, the prompts are in the prefix cache.
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"instruction": ""}, {"prompt": ""}),
    ):
        answer = engine.generate(batch_of(TEXTS), embedding=True, truncate=True, **ours)
        assert_close(answer.embedding, library.encode(TEXTS, **theirs))


def test_a_model_that_generates_may_embed_in_the_same_steps(tmp_path):
    (model := tiny_model()).save_pretrained(tmp_path)
    sources, engine = random_inputs(model, LENGTHS), Engine(tmp_path, pooling="lasttoken")
    alone = engine.generate(sources[1], max_tokens=4)
    beside, pooled = engine.generate_all(
        [(sources[1], {"max_tokens": 4}), (batch_of(sources), {"embedding": True})]
    )
    hidden = [model.model(torch.tensor([it])).last_hidden_state[0, -1] for it in sources]
    assert_close(pooled.embedding, torch.stack(hidden).detach())
    assert beside.token_ids == alone.token_ids


def test_a_mean_starts_again_after_a_preemption(tmp_path):
    (model := tiny_model()).save_pretrained(tmp_path)
    (source,), steps = random_inputs(model, [60]), []
    engine = Engine(tmp_path, pooling="mean", max_batch_tokens=16, tokens_per_block=4)

    def preempt_once(step):
        steps.append(step)
        if len(steps) == 3:
            engine.planner.queues.preempt(*step.scheduled_tokens)

    (answer,) = engine.generate_all([(source, {"embedding": True})], preempt_once)
    assert answer.metrics.num_preemptions == 1
    hidden = model.model(torch.tensor([source])).last_hidden_state[0]
    assert_close(answer.embedding, hidden.mean(dim=0).detach())


@pytest.fixture(scope="module")
def reranker(causal, tmp_path_factory):
    """sentence-transformers saves it with a module that scores "yes" against "no"."""
    folder = tmp_path_factory.mktemp("reranker")
    options = {"chat_template": RERANK_TEMPLATE}
    library = CrossEncoder(
        str(causal),
        processor_kwargs=options,
        max_length=120,
        prompts={"query": "Judge it."},
        default_prompt_name="query",
    )
    library.save(str(folder), create_model_card=False)
    return folder


def test_a_label_token_reranker_computes_a_shared_query_once(reranker):
    query, documents = "How many leaves has an octavo? " * 8, [*TEXTS, "", "leaves " * 200]
    expected = CrossEncoder(str(reranker), device="cpu").predict([(query, it) for it in documents])
    engine, steps = Engine(reranker, has_tokenizer=True, tokens_per_block=4), []
    (answer,) = engine.generate_all(
        [(pairs_of(query, documents), {"scores": True, "truncate": True})],
        lambda step: steps.append(sum(step.scheduled_tokens.values())),
    )
    assert_close(answer.scores, expected)
    num_shared = len(AutoTokenizer.from_pretrained(reranker).encode(query))
    assert answer.usage.num_cached_tokens >= (len(documents) - 1) * num_shared
    assert sum(steps) == answer.usage.num_prompt_tokens - answer.usage.num_cached_tokens


def test_label_tokens_may_be_named_for_a_plain_causal_model(causal):
    expected = CrossEncoder(str(causal), device="cpu").predict([("leaves", it) for it in TEXTS])
    engine = Engine(causal, has_tokenizer=True, label_tokens=("yes", "no"))
    assert_close(engine.generate(pairs_of("leaves", TEXTS), scores=True).scores, expected)
    with pytest.raises(StartupError, match="no token 'perhaps not'"):
        Engine(causal, label_tokens=("yes", "perhaps not"))


def test_an_encoder_decoder_classifier_is_refused(tmp_path):
    tiny_encoder_model("bart", loader=Classifier).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="BartForSequenceClassification cannot be served"):
        Engine(tmp_path)


def test_an_encoder_decoder_that_was_saved_without_its_head_generates(tmp_path):
    tiny_encoder_model("bart", loader=AutoModel).save_pretrained(tmp_path / "bare")
    BartForConditionalGeneration.from_pretrained(tmp_path / "bare").save_pretrained(
        tmp_path / "all"
    )
    bare, whole = (
        Engine(tmp_path / it).generate([5, 6, 7], max_tokens=3) for it in ("bare", "all")
    )
    assert (bare.token_ids, bare.logprobs) == (whole.token_ids, whole.logprobs)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"architectures": ["LlamaBiModel"]}, "no such class"),
        ({"architectures": ["BidirectionalForSequenceClassification"]}, "no such class"),
        ({"auto_map": {"AutoModel": "own.LlamaModel"}}, "code of its own"),
    ],
)
def test_an_embedder_of_another_class_is_not_served_as_a_plain_decoder(tmp_path, change, reason):
    tiny_model().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    listed = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "pooling"}]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "pooling").mkdir()
    (tmp_path / "pooling" / "config.json").write_text('{"pooling_mode": "mean"}')
    with pytest.raises(StartupError, match=reason):
        Engine(tmp_path)


@pytest.mark.parametrize("name", [SST2, MPNET])
def test_published_models_match(name):
    texts = ["A lovely little book.", "The binding fell apart. " * 40]
    engine = Engine(name, has_tokenizer=True)
    if name == MPNET:
        theirs = SentenceTransformer(name, device="cpu").encode(texts)
        assert_close(engine.generate(batch_of(texts), embedding=True).embedding, theirs)
    else:
        ids = AutoTokenizer.from_pretrained(name)(texts).input_ids
        ours = engine.generate(batch_of(texts), scores=True, raw_scores=True).scores
        assert_close(ours, logits_of(Classifier.from_pretrained(name), ids))
