"""Readers of a real server's KV events, over the RPC and over Redis."""

import json
import subprocess
import sys

import pytest

from octavo import Client, KvIndex, prompt_hashes
from octavo.redis_events import RedisEvents
from tests.support.adapters import save_peft
from tests.support.checkpoints import tiny_model
from tests.support.kv_readers import Watcher, fresh_snapshot, is_exact, wait_until_exact
from tests.support.programs import (
    OCTAVO,
    Program,
    assert_clear_error,
    bound_socket,
    clean_environment,
    run_octavo,
    start_local_server,
)
from tests.support.redis import RedisServer
from tests.support.serving import generate_all, random_prompts, wait_for, wait_until_idle

BLOCK = 16
HASHER = """
import json, sys
from octavo_api.block_hash import prompt_hashes
root, prompt, owners = json.loads(sys.argv[1])
chains = [prompt_hashes(bytes.fromhex(root), prompt, 16, **owner) for owner in owners]
print(json.dumps([[each.hex() for each in chain] for chain in chains]))
"""


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server.start()


@pytest.fixture(scope="module")
def address(plain_model, redis):
    settings = {"kv_blocks": 48, "kv_host_bytes": 200_000, "redis_stream_bytes": 20_000}
    with start_local_server(plain_model, redis=redis.url, **settings) as server:
        yield server.address


def overflow_the_cache(address, seed):
    stems = random_prompts([40] * 4, 320, seed)
    tails = random_prompts(range(20, 68, 2), 320, seed + 1)
    prompts = [stems[index % 4] + tail for index, tail in enumerate(tails)]
    generate_all(address, prompts, max_tokens=5, ignore_eos=True)
    wait_until_idle(address)


def test_readers_hold_the_exact_state_after_evictions_and_see_no_tokens(address, redis):
    with Watcher(address) as watcher, RedisEvents(redis.url) as early:
        wait_until_exact(early, address)
        for seed in (0, 2, 0):
            overflow_the_cache(address, seed)
            early.poll()
        wait_for(lambda: is_exact(watcher.index, address), "the RPC to give the exact state")
        wait_until_exact(early, address)
    with RedisEvents(redis.url) as late:
        wait_until_exact(late, address)
    events = [event for batch in watcher.batches for event in batch.events]
    assert {event.WhichOneof("change") for event in events} == {"stored", "removed", "updated"}
    assert not any(block.token_ids for event in events for block in event.stored.blocks)
    assert not any(block.token_ids for block in fresh_snapshot(address).blocks.values())


def test_a_reader_recovers_from_a_gap_on_an_idle_server(address, redis):
    overflow_the_cache(address, 4)
    with RedisEvents(redis.url) as early:
        wait_until_exact(early, address)
    (key,) = redis.stream_keys()
    wait_for(lambda: redis.client.xdel(key, redis.client.xrange(key)[0][0]), "a deletion")
    with RedisEvents(redis.url) as late:
        wait_until_exact(late, address)


def test_another_process_computes_the_hashes_and_predicts_the_hits(address, tmp_path):
    """F28."""
    (prompt,) = random_prompts([4 * BLOCK + 1], 320, 6)
    with Client(address) as client:
        owners = []
        for seed, name in enumerate(("first", "second")):
            save_peft(tmp_path / name, tiny_model(), seed, target_modules=["q_proj", "v_proj"])
            digest = client.add_adapter(name, tmp_path / name).digest
            owners += [(name, {"adapter_digest": digest, "cache_salt": salt}) for salt in "ab"]
        root = client.model_info().root_hash
        argument = json.dumps([root.hex(), prompt[:-1], [owner for _, owner in owners]])
        printed = subprocess.check_output(
            [sys.executable, "-c", HASHER, argument], env=clean_environment(PYTHONHASHSEED="4321")
        )
        chains = [list(map(bytes.fromhex, chain)) for chain in json.loads(printed)]
        assert len({each for chain in chains for each in chain}) == 16
        for (name, owner), chain in zip(owners, chains, strict=True):
            assert chain == prompt_hashes(root, prompt[:-1], BLOCK, **owner)
            options = {"adapter": name, "cache_salt": owner["cache_salt"], "max_tokens": 1}
            for length, expected in ((2 * BLOCK + 1, 0), (len(prompt), 2), (len(prompt), 4)):
                index = KvIndex()
                index.workers["only"] = fresh_snapshot(address)
                assert index.cached_tokens("only", chain) == expected * BLOCK
                usage = client.generate(prompt[:length], **options).usage
                assert usage.num_cached_tokens // BLOCK == expected
                wait_until_idle(address)


def test_the_command_prints_events_from_either_source(address, redis):
    (prompt,) = random_prompts([BLOCK + 1], 320, 7)
    with (
        Program(*OCTAVO, "events", "--server", address) as text,
        Program(*OCTAVO, "events", "--redis", redis.url, "--json") as as_json,
        Client(address) as client,
    ):
        text.wait_for_line("created: epoch")
        client.generate(prompt, max_tokens=1)
        (first,) = prompt_hashes(client.model_info().root_hash, prompt, BLOCK)
        text.wait_for_line(f"stored: group 0, window none, block {first.hex()}")
        as_json.wait_for_line(first.hex())
        assert json.loads(as_json.output.splitlines()[0])["created"]["tokens_per_block"] == BLOCK


def test_the_command_explains_a_bad_source(address):
    with bound_socket() as holder:
        url = f"redis://:s3cret@127.0.0.1:{holder.getsockname()[1]}"
        assert_clear_error(run_octavo("events", "--redis", url, "--server", address), "not both")
        result = run_octavo("events", "--redis", url)
    assert_clear_error(result, "cannot read from redis://127.0.0.1")
    assert "s3cret" not in result.stderr
