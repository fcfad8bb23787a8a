"""The `octavo` command, as a user types it."""

import json
import re

import pytest

from octavo import Client
from octavo_api.settings.core import FIELDS
from tests.support.programs import (
    OCTAVO,
    Program,
    assert_clear_error,
    bound_socket,
    run_octavo,
)

CHAT = [{"role": "user", "content": "Hello"}]
ON_CPU = ("--device", "cpu", "--kv-blocks", 512)


def output_of(*arguments, **variables):
    result = run_octavo(*arguments, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_help_spells_out_every_command_and_setting():
    overview = output_of("--help")
    flags = set()
    for command in ("generate", "chat", "batch", "status", "bench"):
        assert re.search(rf"^ +{command} ", overview, re.MULTILINE)
    for command in ("serve", "scheduler", "worker", "gateway"):
        assert re.search(rf"^ +{command} ", overview, re.MULTILINE)
        text = output_of(command, "--help", COLUMNS="80")
        assert f"octavo {command} " in text
        flags |= set(re.findall(r"^ +--([a-z-]+) ", text, re.MULTILINE))
    assert {name.replace("_", "-") for name in FIELDS} <= flags


def test_help_groups_the_settings_with_the_common_ones_first():
    text = output_of("serve", "--help", COLUMNS="80")
    sections = dict(re.findall(r"^(\w.*):\n((?: .*\n)+)", text, re.MULTILINE))
    assert list(sections)[:3] == ["Arguments", "Options", "Common settings"]
    assert "--max-model-len " in sections["Common settings"]
    assert "--peft-max-adapter-size " in sections["LoRA adapters"]
    assert "Other settings" not in sections


def test_generate_starts_a_model_and_prints_only_the_answer(chat_model, chat_client):
    printed = output_of("generate", "Hello", "--model", chat_model, "--max-tokens", 8, *ON_CPU)
    assert printed == chat_client.generate(CHAT, max_tokens=8).text + "\n"


def test_generate_passes_its_options_to_a_running_server(chat_server, chat_client):
    options = {"max_tokens": 12, "temperature": 2.0, "top_k": 50, "top_p": 0.9, "seed": 3}
    text = chat_client.generate("Hello", **options).text
    stop = text[-6:]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    printed = output_of(
        "generate", "Hello", "--raw", f"--stop={stop}", *flags, OCTAVO_SERVER=chat_server.address
    )
    assert printed == text.partition(stop)[0] + "\n"


def test_status_shows_the_model_and_its_workers(plain_server, plain_model):
    text = output_of("status", "--server", plain_server.address)
    assert f"{plain_model} (LlamaForCausalLM, float32, context 65536)" in text
    assert plain_server.workers[0].address in text
    assert "4096/4096" in text
    state = json.loads(output_of("status", "--json", "--server", plain_server.address))
    assert state["model"]["model"] == str(plain_model)
    assert state["num_open_requests"] == 0
    assert [(w["device_name"], w["num_blocks"]) for w in state["workers"]] == [("CPU", 4096)]


def test_bench_prints_json(plain_model):
    printed = output_of("bench", "single", "--model", plain_model, "--json", "--runs", 1, *ON_CPU)
    (report,) = json.loads(printed)
    assert (report["workload"], report["device"]) == ("single", "CPU")
    assert report["rate"] > 0
    assert report["first_token_ms"].keys() == report["gap_ms"].keys() == {"p50", "p90", "p99"}


def test_bench_compares_with_transformers(plain_model):
    printed = output_of("bench", "mixed", "--model", plain_model, "--runs", 1, *ON_CPU)
    assert re.search(r"mixed .* output tokens/s .* x transformers", printed)


def test_a_flag_beats_a_variable_which_beats_the_file(plain_model, tmp_path):
    config = tmp_path / "octavo.toml"
    config.write_text(
        'device = "cpu"\nport = 0\nserved_model_name = ["filed"]\n'
        "kv_blocks = 10\nmax-model-len = 20\ntokens_per_block = 4\n"
    )
    flags = ("--config", config, "--kv-blocks", 12, "--workers", 2)
    variables = {"OCTAVO_KV_BLOCKS": "11", "OCTAVO_MAX_MODEL_LEN": "21"}
    with Program(*OCTAVO, "serve", plain_model, *flags, **variables) as program:
        address = program.wait_for_line(f"Serving {plain_model} on ").partition(". ")[0]
        with Client(address) as client:
            info, workers = client.model_info(), client.status().workers
        program.process.terminate()
        program.wait()
    assert (info.served_names, info.max_model_len) == (["filed"], 21)
    assert [(w.num_blocks, w.tokens_per_block) for w in workers] == [(12, 4)] * 2


def test_a_bad_setting_is_named(plain_model, tmp_path):
    config = tmp_path / "octavo.toml"
    config.write_text("kv_block = 10\n")
    serve = ("serve", plain_model, "--port", 0)
    assert_clear_error(run_octavo(*serve, "--config", config), "kv_block in", "kv_blocks?")
    assert_clear_error(run_octavo(*serve, OCTAVO_WORKERS="two"), "OCTAVO_WORKERS", "'two'")
    assert_clear_error(run_octavo(*serve, "--dtype", "int3"), "--dtype", "bfloat16")


@pytest.mark.parametrize("command", [["status"], ["generate", "Hi"], ["bench", "single"]], ids=str)
def test_a_server_that_is_not_there(command):
    with bound_socket() as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        result = run_octavo(*command, "--server", address)
    assert_clear_error(result, f"cannot reach a server at {address}", "octavo serve")


def test_a_gateway_in_place_of_a_scheduler(chat_server):
    address = chat_server.url.removeprefix("http://")
    for given in (address, f"{chat_server.url}/v1"):
        result = run_octavo("status", "--server", given)
        assert_clear_error(result, address, "the scheduler's gRPC address", "50051")
        assert "frame" not in result.stderr


def test_a_worker_in_place_of_a_scheduler(plain_server):
    result = run_octavo("status", "--server", plain_server.workers[0].address)
    assert_clear_error(result, "a worker's, not a scheduler's")


def test_a_model_folder_that_is_not_there(tmp_path):
    result = run_octavo("generate", "Hello", "--model", tmp_path / "missing", *ON_CPU)
    assert_clear_error(result, f"{tmp_path / 'missing'} is not a folder")


def test_a_refused_request(chat_server):
    result = run_octavo("generate", "Hello", "--top-p", 2, "--server", chat_server.address)
    assert_clear_error(result, "top_p: must be above 0 and at most 1")


def test_flags_that_contradict_each_other(plain_server, plain_model):
    command = ("generate", "Hello", "--server", plain_server.address)
    assert_clear_error(run_octavo(*command, "--model", plain_model), "not both")
    assert_clear_error(run_octavo(*command, "--kv-blocks", 8), "--kv-blocks has no effect")
