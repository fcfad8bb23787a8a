"""Adapters from the command line, and a server that has them off."""

import json
import re
import shutil

import grpc
import pytest
from transformers import AutoModelForCausalLM

from octavo import Client, OctavoError
from tests.support.checkpoints import tiny_model
from tests.support.programs import assert_clear_error, run_octavo, start_local_server
from tests.support.served_adapters import OPTIONS, PROMPT, base_sample, listed, make_sample

CHAT = [{"role": "user", "content": "Hello"}]
COMMIT = "c0ffee" + "0" * 34


@pytest.fixture(scope="module")
def sample(chat_model, tmp_path_factory):
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    return make_sample(tmp_path_factory.mktemp("sample"), model)


def output_of(*arguments, **variables):
    result = run_octavo(*arguments, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_add_generate_list_and_remove(chat_server, chat_client, sample):
    server = ("--server", chat_server.address)
    printed = output_of("adapter", "add", "poet", sample.folder, *server)
    digest = listed(chat_client)["poet"].digest
    assert re.fullmatch(rf"Added poet: rank 4, .*, digest {digest[:12]}\n", printed)

    generate = ("generate", "Hello", "--adapter", "poet", "--max-tokens", 6, *server)
    adapted, base = (chat_client.generate(CHAT, max_tokens=6, adapter=a) for a in ("poet", None))
    assert output_of(*generate) == adapted.text + "\n" != base.text + "\n"
    assert re.search(
        rf"poet +4 .* {digest[:12]} +device +\(public\)", output_of("adapter", "list", *server)
    )
    entries = json.loads(output_of("adapter", "list", "--json", *server))
    (entry,) = (entry for entry in entries if entry["name"] == "poet")
    assert (entry["digest"], entry["residency"][0]["state"]) == (digest, "TASK_STATE_DONE")

    assert output_of("adapter", "remove", "poet", *server) == "Removed poet\n"
    assert_clear_error(run_octavo(*generate), "no adapter is named 'poet'")


def test_a_hub_id_is_found_in_the_local_cache(chat_server, chat_client, sample, tmp_path):
    repository = tmp_path / "hub" / "models--someone--poet"
    shutil.copytree(sample.folder, repository / "snapshots" / COMMIT)
    (repository / "snapshots" / COMMIT / "owners.toml").write_text("public = true")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    offline = {
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
    }
    add = ("adapter", "add", "--server", chat_server.address, "hub")
    output_of(*add, "someone/poet", "--tenant", "red", "--tenant", "blue", **offline)
    # The repository's own owners.toml has no say.
    output_of(*add, "someone/poet", **offline)
    assert listed(chat_client)["hub"].tenants == ["blue", "red"]
    assert_clear_error(run_octavo(*add, "someone/else", **offline), "someone/else is not a folder")
    sample.assert_served_as(chat_client, "hub", tenant="red")
    assert ", only for blue, red, " in output_of(*add, sample.folder)
    assert ", public, " in output_of(*add, sample.folder, "--public")
    chat_client.remove_adapter("hub")


def test_bench_registers_its_adapter_and_runs_on_it(plain_model):
    flags = ("--model", plain_model, "--device", "cpu", "--kv-blocks", 64, "--runs", 1, "--json")
    result = run_octavo("bench", "adapter-single", *flags)
    assert result.returncode == 0, result.stderr
    assert "registering 1 adapters" in result.stderr
    (report,) = json.loads(result.stdout)
    assert report["workload"] == "adapter-single"
    assert report["rate"] > 0


def test_a_server_with_adapters_off_says_so(plain_model, sample):
    with (
        start_local_server(plain_model, adapters=False, kv_blocks=8) as server,
        Client(server.address) as client,
    ):
        for call in (
            lambda: client.add_adapter("a", sample.folder),
            lambda: client.generate(PROMPT, adapter="a", **OPTIONS),
            lambda: client.generate(PROMPT, adapter=1, adapter_files=sample.files, **OPTIONS),
        ):
            with pytest.raises(OctavoError, match="--no-adapters") as caught:
                call()
            assert caught.value.code == grpc.StatusCode.FAILED_PRECONDITION
        assert (client.list_adapters(), client.reset_adapter_device_cache()) == ([], 0)
        assert not client.model_info().lora_modules
        assert not client.status().workers[0].HasField("adapter_cache")
        base_sample(tiny_model()).assert_served_as(client, None)
