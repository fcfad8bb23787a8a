"""Mamba and RecurrentGemma through real processes, in steps padded as CUDA graphs are."""

import pytest
from safetensors.torch import load_file, save_file

from octavo_api.errors import OctavoError
from tests.support import formulas, parity
from tests.support.option_servers import serve
from tests.support.recurrent import TINY_RECURRENT, VOCAB_SIZE, recurrent_model
from tests.support.served_adapters import make_sample
from tests.support.serving import random_prompts, wait_until_idle

PROMPTS = random_prompts([40, 3, 17], VOCAB_SIZE)
OPTIONS = parity.OPTIONS | {"max_tokens": 6}
NUM_SLOTS = 4
# peft refuses Mamba's out_proj.
TARGETS = {"mamba": ["in_proj", "x_proj", "embeddings"], "recurrent_gemma": "all-linear"}


@pytest.fixture(scope="module", params=TINY_RECURRENT)
def served(request, tmp_path_factory):
    settings = {"max_batch_size": NUM_SLOTS, "max_batch_tokens": 32, "is_padded": True}
    model = recurrent_model(request.param)
    with serve(tmp_path_factory.mktemp(request.param), model, **settings) as served:
        yield served
        wait_until_idle(served.address)


def adapter(served, folder, **options):
    options = {"target_modules": TARGETS[served.model.config.model_type]} | options
    return make_sample(folder, served.model, **options)


def test_adapters_are_pefts_beside_the_base_model(served, tmp_path):
    models = {None: served.model}
    for name, options in {"lora": {}, "dora": {"use_dora": True}}.items():
        models[name] = adapter(served, tmp_path / name, **options).model
        served.client.add_adapter(name, tmp_path / name)
    cases = [(prompt, name) for prompt in PROMPTS[:2] for name in models]
    completions = served.generate_together([(p, OPTIONS | {"adapter": name}) for p, name in cases])
    for (prompt, name), completion in zip(cases, completions, strict=True):
        parity.assert_greedy_match(models[name], prompt, completion, name)
    assert len({round(sum(it.logprobs), 2) for it in completions}) == len(cases)


def test_a_state_that_overflows_hurts_no_neighbour_and_no_heir_to_its_slot(served, tmp_path):
    adapter(served, tmp_path, target_modules=["in_proj", "linear_x"])
    path = tmp_path / "adapter_model.safetensors"
    save_file({name: value * 1e25 for name, value in load_file(path).items()}, path)
    served.client.add_adapter("huge", tmp_path)
    bad, good = (PROMPTS[1], OPTIONS | {"adapter": "huge"}), (PROMPTS[2], OPTIONS)
    results = served.generate_each([bad, good, *[bad] * NUM_SLOTS, *[good] * NUM_SLOTS])
    failures = [it for it in results if isinstance(it, OctavoError)]
    assert len(failures) == NUM_SLOTS + 1
    assert all("overflowed" in str(failure) for failure in failures)
    for completion in (results[1], *results[-NUM_SLOTS:]):
        parity.assert_greedy_match(served.model, PROMPTS[2], completion)


def test_beams_are_transformers(served):
    options = {"beam_width": 3, "max_tokens": 6, "min_tokens": 6}
    expected = formulas.their_beams(served.model, PROMPTS[2], options, use_cache=False)
    formulas.assert_beams(served.generate(PROMPTS[2], **options), expected)


def test_nothing_is_cached_or_announced(served):
    events = served.client.kv_events()
    batches = [next(events)]
    with served.recording() as steps:
        first, second = (served.generate(PROMPTS[0], **OPTIONS) for _ in range(2))
    assert (second.usage.num_cached_tokens, second.token_ids) == (0, first.token_ids)
    served.client.reset_prefix_cache()
    batches.append(next(events))
    events.close()
    assert not any(it.HasField("stored") for batch in batches for it in batch.events)
    assert served.worker().num_cached_blocks == 0

    info, stats = served.client.model_info(), steps[-1].kv_cache
    config = info.model_config
    is_mamba = info.architecture == "MambaForCausalLM"
    assert (config.num_rnn_layers, config.num_attention_layers) == ((2, 0) if is_mamba else (3, 1))
    assert (stats.allocated_bytes == 0) == is_mamba
    assert max(step.kv_cache.used_num_blocks for step in steps) == 3
    assert (stats.reused_blocks, stats.cache_hit_rate) == (0, 0)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"draft_token_ids": [5, 6]}, "speculation.drafts"),
        ({"max_draft_tokens": 2}, "speculation.max_draft_tokens"),
        ({"logits_callback": print}, "logits_callback"),
        ({"position_ids": [0, 2, 4]}, "position_ids"),
        ({"pin_ms": 1000}, "kv_cache.pin_ms"),
        ({"retention_ranges": [(0, 16, 80, 0)]}, "kv_cache.retention_ranges"),
        ({"request_type": "context_only"}, "request_type"),
    ],
    ids=str,
)
def test_what_state_rules_out_is_refused_by_name(served, options, field):
    (error,) = served.generate_each([(PROMPTS[1], OPTIONS | options)])
    assert error.field == field


@pytest.mark.parametrize("served", ["mamba"], indirect=True)
def test_an_adapter_that_transformers_would_pass_over_is_refused(served, tmp_path):
    sample = adapter(served, tmp_path, target_modules=["dt_proj"])
    own, base = (parity.teacher_forced(it, PROMPTS[2], [5]) for it in (sample.model, served.model))
    assert own.equal(base)
    with pytest.raises(OctavoError, match="dt_proj"):
        served.client.add_adapter("time", tmp_path)
