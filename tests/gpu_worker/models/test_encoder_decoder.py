"""T5, BART and Whisper against transformers, with the real planner and runner."""

import json
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput

from octavo_api.runtime.process import StartupError
from tests.support.encoders import (
    as_argument,
    as_option,
    assert_decoder_match,
    decoder_logprobs,
    random_inputs,
    tiny_encoder_model,
)
from tests.support.in_process import Engine
from tests.support.parity import chosen

KINDS = ("t5", "flan-t5", "bart", "whisper")
SMALL = {"tokens_per_block": 4, "kv_blocks": 40, "max_batch_tokens": 64, "max_batch_size": 8}
LONG = {"max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(kind, **settings):
        model, folder = tiny_encoder_model(kind), tmp_path_factory.mktemp(kind)
        model.save_pretrained(folder)
        return model, Engine(folder, **SMALL | settings)

    return load


def start_of(model):
    return [model.config.decoder_start_token_id]


@pytest.mark.parametrize("kind", KINDS)
def test_batched_chunked_and_preempted(load, kind, caplog):
    model, engine = load(kind)
    assert "no use for" not in caplog.text
    sources = random_inputs(model, (1, 5, 16, 17, 33, 64, 2, 9))
    prompts = [start_of(model) + list(range(10, 10 + n)) for n in (0, 3, 70, 0, 16, 1, 0, 0)]
    before = engine.planner.num_preemptions
    options = {"max_tokens": 50, "ignore_eos": True}
    answers = engine.generate_all(
        [(p, options | as_option(s)) for p, s in zip(prompts, sources, strict=True)]
    )
    assert engine.planner.num_preemptions > before
    for source, prompt, answer in zip(sources, prompts, answers, strict=True):
        assert_decoder_match(model, source, prompt, answer)
        assert answer.usage.num_encoder_tokens == (25 if kind == "whisper" else len(source))


@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_only_the_same_input_of_the_same_tenant_shares_kv(load, kind):
    model, engine = load(kind)
    one, other = random_inputs(model, (20, 20), seed=1)
    # They differ only at the end, which in an encoder changes every output.
    other[:-1] = one[:-1]
    prompt = start_of(model) + list(range(20, 40))

    def cached(source, prompt=prompt, **options):
        answer = engine.generate(prompt, **LONG, **as_option(source), **options)
        assert_decoder_match(model, source, prompt, answer)
        return answer.usage.num_cached_tokens, bool(answer.usage.num_cached_encoder_tokens)

    assert cached(one) == (0, False)
    assert cached(one) == (20, True)
    assert cached(other) == (0, False)
    assert cached(one, prompt[:1]) == (0, True)
    assert cached(one, tenant="another") == cached(one, cache_salt="salt") == (0, False)


def test_samples_of_one_input_run_the_encoder_once(load):
    model, engine = load("bart")
    (source,), encoded = random_inputs(model, [30], seed=2), []
    options = LONG | {"num_sequences": 4, "temperature": 1.0, "seed": 1}
    (answer,) = engine.generate_all([(source, options)], lambda it: encoded.extend(it.encodings))
    assert len(encoded) == 1 and len({tuple(it.token_ids) for it in answer.sequences}) == 4
    for it in answer.sequences:
        expected = decoder_logprobs(model, source, start_of(model), it.token_ids)
        assert it.logprobs == pytest.approx(chosen(expected, it.token_ids).tolist(), abs=1e-3)


@pytest.mark.parametrize(("kind", "width"), list(product(["t5", "bart"], [4, 10])))
def test_beams_match_transformers_even_when_they_outnumber_the_slots(load, kind, width):
    model, engine = load(kind)
    sources = random_inputs(model, (40, 7), seed=3)
    options = {"max_tokens": 8, "beam_width": width, "length_penalty": 1.0}
    answers = engine.generate_all([(source, options) for source in sources])
    for source, answer in zip(sources, answers, strict=True):
        expected = model.generate(
            **as_argument(model, source),
            max_new_tokens=8,
            num_beams=width,
            num_return_sequences=width,
            early_stopping=True,
            use_cache=False,
            output_scores=True,
            return_dict_in_generate=True,
        )
        for beam, ids in zip(answer.sequences, expected.sequences.tolist(), strict=True):
            assert beam.token_ids == ids[1:][: len(beam.token_ids)]
        scores = [beam.beam_score for beam in answer.sequences]
        assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)


@pytest.mark.parametrize("kind", ["t5", "bart", "whisper"])
def test_the_encoders_output_is_returned_even_if_its_blocks_are_cached(load, kind):
    model, engine = load(kind)
    (source,) = random_inputs(model, [19], seed=4)
    expected = model.get_encoder()(**as_argument(model, source)).last_hidden_state[0].detach()
    options = LONG | as_option(source) | {"encoder_output": True, "num_sequences": 2}
    for answer in engine.generate_all([(None, options)] * 2):
        np.testing.assert_allclose(answer.encoder_output, expected, atol=1e-4)
        assert_decoder_match(model, source, start_of(model), answer)


def test_a_forced_first_token_is_read_from_an_older_folders_config(tmp_path):
    model, path = tiny_encoder_model("bart"), tmp_path / "config.json"
    model.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"forced_bos_token_id": 0}))
    assert_decoder_match(model, [5, 6], [2, 0], Engine(tmp_path).generate([5, 6], **LONG))


def test_features_stand_in_for_a_text_encoders_output(load):
    model, engine = load("t5")
    features, (source,) = torch.randn(11, 48), random_inputs(model, [9], seed=5)
    given, beside = engine.generate_all([(None, LONG | as_option(features)), (source, LONG)])
    outputs = BaseModelOutput(features[None])
    assert_decoder_match(model, None, start_of(model), given, encoder_outputs=outputs)
    assert_decoder_match(model, source, start_of(model), beside)


def cross_blocks(model):
    if model.config.model_type == "t5":
        return [(block.layer[1].EncDecAttention, None) for block in model.decoder.block]
    return [(it.encoder_attn, it.encoder_attn_layer_norm) for it in model.model.decoder.layers]


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_mask_hides_outputs_by_position_and_its_last_row_lasts(load, kind):
    model, engine = load(kind)
    (source,), prompt = random_inputs(model, [37], seed=6), [*start_of(model), 7, 8, 9, 10]
    mask = torch.rand(8, 37, generator=torch.Generator().manual_seed(0)) < 0.4
    plain = LONG | as_option(source)
    engine.generate(prompt, **plain)
    masked, beside = engine.generate_all(
        [(prompt, plain | {"cross_attention_mask": mask}), (prompt, plain)]
    )
    assert masked.usage.num_cached_tokens == 0 < masked.usage.num_cached_encoder_tokens
    assert_decoder_match(model, source, prompt, beside)
    rows = mask[torch.arange(len(prompt) + 11).clamp(max=7)]
    added = torch.where(rows, 0.0, -torch.inf)[None, None]
    key = "mask" if kind == "t5" else "attention_mask"
    hooks = [
        attention.register_forward_pre_hook(lambda _, a, k: (a, k | {key: added}), with_kwargs=True)
        for attention, _ in cross_blocks(model)
    ]
    try:
        assert_decoder_match(model, source, prompt, masked)
    finally:
        for hook in hooks:
            hook.remove()
    assert masked.logprobs != pytest.approx(beside.logprobs, abs=0.01)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_one_request_of_a_batch_skips_cross_attention(load, kind):
    model, engine = load(kind)
    (source,) = random_inputs(model, [12], seed=7)
    skipping, beside = engine.generate_all(
        [(source, LONG | {"skip_cross_attention": True}), (source, LONG)]
    )
    assert_decoder_match(model, source, start_of(model), beside)
    # Given no encoder output, transformers' decoder leaves those blocks out too.
    ids = torch.tensor([start_of(model) + skipping.token_ids[:-1]])
    hidden = model.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state[0]
    logits = model.lm_head(hidden * 48**-0.5 if kind == "t5" else hidden)
    expected = (logits + getattr(model, "final_logits_bias", 0)).log_softmax(dim=-1)
    assert skipping.token_ids == expected.argmax(dim=-1).tolist()
    assert skipping.logprobs == pytest.approx(expected.amax(dim=-1).tolist(), abs=1e-3)


def test_quantised_weights_and_kv_change_only_the_rounding(load):
    model, engine = load("bart", quantization="int8", kv_dtype="int8")
    (source,) = random_inputs(model, [30])
    answer = engine.generate(source, **LONG)
    expected = chosen(decoder_logprobs(model, source, [2], answer.token_ids), answer.token_ids)
    assert 1e-4 < (torch.tensor(answer.logprobs) - expected).abs().mean() < 0.1


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("t5", {"speculation": "ngram"}, "cannot be served with --speculation"),
        ("t5", {"kv_host_bytes": 1 << 20}, "cannot be served with --kv-host-bytes"),
        ("whisper", {"max_batch_tokens": 24}, "--max-batch-tokens must be at least 25"),
        ("bert", {"cross_kv_fraction": 0.5}, "needs an encoder-decoder"),
    ],
)
def test_settings_that_cannot_work_are_refused(load, kind, settings, message):
    with pytest.raises(StartupError, match=message):
        load(kind, **settings)


def test_the_cross_pool_takes_its_share_of_the_memory(load):
    _, engine = load("t5", kv_blocks=None, kv_memory_fraction=0.001, cross_kv_fraction=0.75)
    own, cross = engine.planner.kv.all_pools
    assert cross.num_blocks / own.num_blocks == pytest.approx(3, rel=0.01)
