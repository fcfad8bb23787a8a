"""Mamba and RecurrentGemma through real processes, in steps padded as CUDA graphs are."""

import json

import pytest
from safetensors.torch import load_file, save_file

from octavo import KvIndex
from octavo_api.block_hash import prompt_hashes
from octavo_api.errors import OctavoError
from octavo_api.v1.kv_pb2 import CACHE_KIND_STATE
from tests.support import formulas, parity
from tests.support.option_servers import serve
from tests.support.recurrent import TINY_RECURRENT, VOCAB_SIZE, recurrent_model
from tests.support.served_adapters import make_sample
from tests.support.serving import random_prompts, wait_for, wait_until_idle

PROMPTS = random_prompts([40, 3, 17], VOCAB_SIZE)
OPTIONS = parity.OPTIONS | {"max_tokens": 6}
NUM_SLOTS, NUM_SNAPSHOTS = 4, 4
PUBLIC_IDS = list(range(10, 50))
# peft refuses Mamba's out_proj.
TARGETS = {"mamba": ["in_proj", "x_proj", "embeddings"], "recurrent_gemma": "all-linear"}


@pytest.fixture(scope="module", params=TINY_RECURRENT)
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (public := folder / "public.json").write_text(json.dumps(PUBLIC_IDS))
    settings = {"max_batch_size": NUM_SLOTS, "max_batch_tokens": 32, "is_padded": True}
    tiers = {"state_snapshots": NUM_SNAPSHOTS, "kv_blocks": 64, "kv_host_bytes": 16 << 20}
    tiers["kv_store_dir"] = str(folder / "store")
    model = recurrent_model(request.param)
    with serve(folder, model, "--public-prefix", public, **settings, **tiers) as served:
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


def num_cached(served, prompt, **options):
    completion = served.generate(prompt, **OPTIONS | options)
    parity.assert_greedy_match(served.model, prompt, completion)
    return completion.usage.num_cached_tokens


def evict_snapshots(served, seed):
    prompts = random_prompts([30] * NUM_SNAPSHOTS, VOCAB_SIZE, seed)
    for prompt in prompts:
        served.generate(prompt, max_tokens=1)


def test_a_second_turn_finds_its_state_on_the_device_on_the_host_and_in_the_store(served):
    first, more = random_prompts([60, 9], VOCAB_SIZE, seed=1)
    second = [*first, *served.generate(first, **OPTIONS).token_ids, *more]
    before = served.worker().kv_cache
    assert num_cached(served, second) == 48
    assert served.worker().kv_cache.onboarded_blocks == before.onboarded_blocks

    evict_snapshots(served, seed=2)
    assert num_cached(served, second) == 48
    assert served.worker().kv_cache.onboarded_blocks > before.onboarded_blocks

    wait_for(lambda: (it := served.worker().kv_cache).saved_blocks == it.offloaded_blocks, "saves")
    served.client.reset_prefix_cache()
    assert num_cached(served, second) == 48
    assert served.worker().kv_cache.loaded_blocks > before.loaded_blocks


def test_a_snapshot_is_its_tenants_own_unless_its_prefix_is_public(served):
    (tail,) = random_prompts([80], VOCAB_SIZE, seed=3)
    prompt = [*PUBLIC_IDS, *tail]
    assert [num_cached(served, prompt, tenant=it) for it in "abb"] == [0, 32, 112]
    assert num_cached(served, prompt, tenant="b", cache_salt="other") == 32


def test_a_pinned_snapshot_stays_on_the_device(served):
    (prompt,) = random_prompts([30], VOCAB_SIZE, seed=4)
    pin = served.generate(prompt, pin_ms=60_000, **OPTIONS).kv_cache
    evict_snapshots(served, seed=5)
    before = served.worker().kv_cache
    assert num_cached(served, prompt) == 16
    assert served.worker().kv_cache.onboarded_blocks == before.onboarded_blocks
    assert served.client.unpin(pin.pin_id)


def test_a_reader_of_events_predicts_the_hits(served):
    (prompt,) = random_prompts([70], VOCAB_SIZE, seed=6)
    served.generate(prompt, **OPTIONS)
    index, events = KvIndex(), served.client.kv_events()
    while not index.workers:
        index.apply(next(events))
    events.close()
    (worker,), info = index.workers, served.client.model_info()
    hashes = prompt_hashes(info.root_hash, prompt[:-1], info.tokens_per_block)
    assert index.cached_tokens(worker, hashes) == num_cached(served, prompt) == 48

    config, is_mamba = info.model_config, info.architecture == "MambaForCausalLM"
    assert (config.num_rnn_layers, config.num_attention_layers) == ((2, 0) if is_mamba else (3, 1))
    paged, snapshots = info.cache_groups
    assert (paged.block_bytes == 0) == is_mamba
    assert (snapshots.kind, snapshots.num_blocks) == (CACHE_KIND_STATE, NUM_SNAPSHOTS)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"draft_token_ids": [5, 6]}, "speculation.drafts"),
        ({"logits_callback": print}, "logits_callback"),
        ({"position_ids": [0, 2, 4]}, "position_ids"),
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
