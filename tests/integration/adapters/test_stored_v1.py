"""An adapter store and a KV block store that an earlier release wrote open whole."""

import shutil
from pathlib import Path

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from octavo import Client, PeftTaskNotCachedException
from tests.support import parity
from tests.support.programs import start_local_server
from tests.support.served_adapters import OPTIONS, listed

STORED = Path(__file__).with_name("stored_v1")
SOURCES = {"7": "experts", "org/legal": "legal", "shipped": "shipped", "support": "support"}
OWNERS = {"7": ["initech"], "org/legal": ["acme", "initech"], "shipped": [], "support": []}
# The store has the first two blocks of this prompt for some callers, and the public prefix's one.
PROMPT, PUBLIC_PREFIX = list(range(3, 36)), list(range(40, 57))


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "copy")
    shutil.copytree(folder / "peft" / "shipped", folder / "adapter-dir" / "shipped")
    return folder


@pytest.fixture(scope="module")
def client(copy):
    """The adapter store is found as it would be in the default state folder."""
    settings = {
        "state_home": str(copy / "state"),
        "adapter_dir": str(copy / "adapter-dir"),
        "kv_store_dir": str(copy / "kv"),
        "public_prefix": [str(copy / "public_prefix.json")],
        "kv_blocks": 24,
        "kv_host_bytes": 1 << 20,
    }
    with start_local_server(copy / "model", **settings) as server, Client(server.address) as client:
        yield client


def assert_right(completion, prompt, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(STORED / "model")
    if adapter:
        model = PeftModel.from_pretrained(model, STORED / "peft" / SOURCES[adapter])
    parity.assert_greedy_match(model.eval(), prompt, completion)


def test_every_name_opens_in_place_with_its_owners_and_its_digest(client, copy):
    adapters = listed(client)
    assert {name: adapter.tenants for name, adapter in adapters.items()} == OWNERS
    assert not any(adapter.problem for adapter in adapters.values())
    stored = {path.stem for path in (STORED / "state" / "adapters" / "versions").iterdir()}
    assert {adapter.digest for adapter in adapters.values()} == stored
    assert not (copy / "state" / "models").exists()


@pytest.mark.parametrize("name", SOURCES)
def test_each_adapter_gives_pefts_answer_to_its_owners_alone(client, name):
    prompt = [9, 8, 7, 6, 5]
    assert_right(client.generate(prompt, adapter=name, tenant="initech", **OPTIONS), prompt, name)
    if OWNERS[name]:
        with pytest.raises(PeftTaskNotCachedException):
            client.generate(prompt, adapter=name, tenant="stranger", **OPTIONS)


@pytest.mark.parametrize("name", SOURCES)
def test_the_same_files_added_again_keep_their_digest_and_owners(client, name):
    before, again = listed(client)[name], client.add_adapter(name, STORED / "peft" / SOURCES[name])
    assert (again.digest, again.tenants) == (before.digest, OWNERS[name])


@pytest.mark.parametrize(
    ("prompt", "caller", "num_cached_tokens"),
    [
        (PROMPT, {}, 32),
        (PROMPT, {"tenant": "acme", "cache_salt": "s"}, 32),
        (PROMPT, {"tenant": "acme", "adapter": "org/legal"}, 32),
        (PROMPT, {"tenant": "initech", "adapter": "7"}, 32),
        (PUBLIC_PREFIX, {"tenant": "stranger"}, 16),
        (PROMPT, {"tenant": "acme"}, 0),
        (PROMPT, {"tenant": "initech", "adapter": "org/legal"}, 0),
    ],
)
def test_the_kv_store_hits_for_those_who_wrote_it(client, prompt, caller, num_cached_tokens):
    completion = client.generate(prompt, **caller, **OPTIONS)
    assert completion.usage.num_cached_tokens == num_cached_tokens
    assert_right(completion, prompt, caller.get("adapter"))
