"""The key-only cache, with an indexer's keys in it, through real processes."""

import pytest
import torch

from octavo import Client, OctavoError
from tests.support import parity
from tests.support.adapter_kinds import generate_together
from tests.support.adapters import save_peft
from tests.support.deepseek import tiny_deepseek
from tests.support.programs import start_local_server
from tests.support.serving import (
    generate_all,
    random_prompts,
    wait_for,
    wait_until_idle,
    worker_status,
)

SETTINGS = {"kv_blocks": 24, "kv_host_bytes": 4 << 20, "max_batch_tokens": 64}
OPTIONS = parity.OPTIONS | {"max_tokens": 8}
SHORT, LONG, FILLER, STORED, UNSEEN = random_prompts([21, 150, 24 * 16 - 1, 40, 90], 320)


@pytest.fixture(scope="module")
def model():
    return tiny_deepseek("v3.2")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return SETTINGS | {"kv_store_dir": str(tmp_path_factory.mktemp("store"))}


@pytest.fixture(scope="module")
def server(folder, settings):
    with start_local_server(folder, **settings) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client
    wait_until_idle(server.address)


def test_a_token_costs_one_row_a_layer(client):
    config = client.model_info().model_config
    assert config.has_key_only_cache
    assert (config.num_kv_heads, config.head_size, config.indexer_head_size) == (1, 24 + 8, 18)
    (group,) = client.model_info().cache_groups
    assert group.block_bytes == 3 * 16 * (24 + 8 + 18) * 4


def test_rows_come_back_from_the_host(model, server, client):
    client.generate(LONG, **OPTIONS)
    client.generate(FILLER, max_tokens=1)
    completion = client.generate(LONG, **OPTIONS)
    assert worker_status(server.address).kv_cache.onboarded_blocks >= 9
    assert completion.usage.num_cached_tokens >= 144
    parity.assert_greedy_match(model, LONG, completion)


def test_beams_are_transformers(model, client):
    completion = client.generate(SHORT, beam_width=3, max_tokens=14)
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    # Without its cache, since not every version reorders the indexer's keys.
    beams = model.generate(torch.tensor([SHORT]), max_new_tokens=14, use_cache=False, **options)
    assert [it.token_ids for it in completion.sequences] == beams[:, len(SHORT) :].tolist()


def test_adapters_change_every_projection_but_the_absorbed_one(model, server, client, tmp_path):
    kinds = {
        "attention": {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]},
        "indexer": {"target_modules": ["wq_b", "wk", "weights_proj"]},
        "mlp": {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
        "routed": {
            "target_modules": [],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"],
        },
    }
    models = {None: model}
    for name, options in kinds.items():
        models[name] = save_peft(tmp_path / name, model, **options)
        client.add_adapter(name, tmp_path / name)
    completions = generate_together(server.address, [(it, SHORT) for it in models], **OPTIONS)
    for (name, adapted), completion in zip(models.items(), completions, strict=True):
        parity.assert_greedy_match(adapted, SHORT, completion, name)
        assert not name or completion.logprobs != pytest.approx(completions[0].logprobs, abs=1e-2)

    save_peft(tmp_path / "absorbed", model, target_modules=["kv_b_proj"])
    with pytest.raises(OctavoError, match="kv_b_proj"):
        client.add_adapter("absorbed", tmp_path / "absorbed")


def test_two_stages_of_two_ranks_take_up_what_one_rank_stored(model, folder, settings, client):
    def stats():
        return client.status().workers[0].kv_cache

    least = stats().offloaded_blocks + 2
    client.generate(STORED, max_tokens=1)
    wait_for(lambda: (now := stats()).saved_blocks == now.offloaded_blocks >= least, "the saves")
    with start_local_server(folder, tp=2, pp=2, adapters=False, **settings) as server:
        completions = generate_all(server.address, [STORED, UNSEEN], **OPTIONS)
    assert [it.usage.num_cached_tokens for it in completions] == [32, 0]
    for prompt, completion in zip((STORED, UNSEEN), completions, strict=True):
        parity.assert_greedy_match(model, prompt, completion)
