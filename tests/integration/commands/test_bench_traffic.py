"""`octavo bench` on traces, long contexts and shapes, and against a peer. No test is timed."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from transformers import AutoConfig

from gpu_worker.loading.files import ModelFiles
from gpu_worker.models.registry import read_spec
from gpu_worker.quantization.open_weights import read_config
from octavo import Client
from octavo.bench.driver import Driver
from octavo.bench.peers import STANDARD_PEERS, read_peers
from octavo.bench.replay import agents_workload, trace_workload
from octavo.bench.shapes import CONFIGS, SHAPES
from octavo.bench.timing import Timer
from octavo.bench.workloads import WORKLOADS, BenchError, Workload
from octavo.cli.main import app
from octavo.client.completion import Completion, Usage
from tests.support.serving import wait_until_idle

PEER = """version = 1
[[results]]
peer = "other"
note = "1.0"
device = "CPU"
model = {model}
dtype = "float32"
rates = {{ {rates} }}
"""


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.delenv("OCTAVO_SERVER", raising=False)

    def run(*arguments, as_json=True):
        app(["bench", *map(str, arguments), *["--json"] * as_json], standalone_mode=False)
        out = capsys.readouterr().out
        return json.loads(out) if as_json else out

    return run


def write_trace(folder, entries):
    path = folder / "trace.jsonl"
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def conversation(*lengths, out=2, think_time=0.0):
    turns = [
        {"t": 0, "think_time": think_time, "in": n, "out": out, "hash_runs": [[1, n // 64]]}
        for n in lengths
    ]
    return {"block_size": 64, "requests": turns}


def test_a_conversation_finds_its_history_cached_and_ends_at_the_context_limit(
    bench, plain_server, tmp_path
):
    trace = write_trace(tmp_path, [conversation(70, 140, 200), conversation(130, 1 << 20, 140)])
    (report,) = bench("--trace", trace, "--server", plain_server.address)
    assert (report["num_prompt_tokens"], report["num_output_tokens"]) == (540, 8)
    assert (report["num_skipped"], report["has_arrival_times"]) == (2, True)
    assert report["best_cached_share"] == (64 + 128) / 540
    # In so small a vocabulary, a random token now and then matches too.
    assert 64 + 128 <= report["num_cached_tokens"][0] < 64 + 128 + 8
    assert report["cached_share"] == report["num_cached_tokens"][0] / 540
    assert list(report["first_token_ms"]) == ["p50", "p90", "p99"]


def test_a_mooncake_trace_runs_closed_loop_over_http(bench, chat_server, tmp_path):
    entry = {"input_length": 520, "output_length": 2}
    hours_apart = [entry | {"timestamp": i * 1e7, "hash_ids": [0, 1 + i]} for i in range(2)]
    trace = write_trace(tmp_path, hours_apart)
    table = bench("--trace", trace, "--concurrency", 1, "--url", chat_server.url, as_json=False)
    assert "2, 1 at a time" in table and "49.2% of 49.2%" in table


def test_arrival_times_and_think_times_are_kept_unless_the_loop_is_closed(tmp_path):
    late = conversation(64, 128, think_time=6)
    late["requests"][0]["t"] = 10
    workload = trace_workload(write_trace(tmp_path, [conversation(64), late]), 2, None, None)

    def delays(workload):
        first, second = workload.jobs(100)
        return first.delay_seconds, second.delay_seconds, second.next_turn([]).delay_seconds

    assert delays(workload) == (0, 5, 3)
    assert delays(replace(workload, concurrency=2)) == (0, 0, 0)


def test_agents_takes_the_first_conversations_that_fit(tmp_path):
    usable = conversation(*range(64, 640, 64), out=900)
    entries = [conversation(64), conversation(*[64] * 7, 50_000), *[usable] * 17]
    agents = agents_workload(write_trace(tmp_path, entries))
    assert [turns[0].line for turns in agents.conversations] == list(range(3, 19))
    assert [it.num_output_tokens for it in agents.conversations[0]] == [256] * 8
    with pytest.raises(BenchError, match="has 15"):
        agents_workload(write_trace(tmp_path, entries[:17]))


def test_turn_and_tenants_reach_the_best_cached_share(bench, chat_server, monkeypatch):
    for name, sizes in (("turn", [(16, 2)] * 3), ("tenants", [(16, 2)] * 4)):
        small = replace(WORKLOADS[name], lengths=sizes, prefix_tokens=64)
        if name == "tenants":
            small = replace(
                small, num_prefixes=2, adapter_ranks=(2, 4), adapter_choices=(0, 1, 0, 1)
            )
        monkeypatch.setitem(WORKLOADS, name, small)
    turn, tenants = bench("turn", "tenants", "--runs", 1, "--server", chat_server.address)
    assert turn["best_cached_share"] == 0.8 == pytest.approx(turn["cached_share"], abs=0.01)
    assert tenants["best_cached_share"] == 0.4 == pytest.approx(tenants["cached_share"], abs=0.01)


def test_interference_counts_only_the_long_prompts_and_leaves_no_stream(
    bench, plain_server, monkeypatch
):
    sizes = {"lengths": [(300, 1)] * 2, "background_lengths": ((10, 1000),) * 2}
    monkeypatch.setitem(WORKLOADS, "interference", replace(WORKLOADS["interference"], **sizes))
    (report,) = bench("interference", "--runs", 1, "--server", plain_server.address)
    assert (report["num_prompt_tokens"], report["num_output_tokens"]) == (600, 2)
    assert report["gap_ms"]["p99"] > 0
    wait_until_idle(plain_server.address)


def test_a_stall_that_outlasts_the_long_prompts_is_among_the_gaps():
    stall_seconds, open_prompts, busy = 0.05, [], asyncio.Lock()

    async def stream(prompt, max_tokens, **options):
        if max_tokens == 1:
            open_prompts.append(prompt)
            async with busy:
                await asyncio.sleep(stall_seconds)
            assert open_prompts.pop() is prompt
        else:
            for _ in range(max_tokens):
                async with busy:
                    await asyncio.sleep(0)
                yield Completion(token_ids=[0])
        yield Completion(token_ids=[0], usage=Usage(len(prompt), 0, max_tokens))

    class Scripted(Driver):
        @asynccontextmanager
        async def _connect(self, workload, run):
            yield stream

    workload = Workload("made up", [(9, 1)] * 3, background_lengths=((1, 1 << 30),), concurrency=1)
    with asyncio.Runner() as runner:
        run = Timer(Scripted(runner, ""), workload, 100, 1, "", "").run(0)
    assert len(run.first_token_seconds) == 3
    assert sum(gap > 0.9 * stall_seconds for gap in run.gap_seconds) >= 3


def test_embed_runs_on_a_config_file_and_is_compared_with_its_peer(bench, tmp_path, monkeypatch):
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 99}
    (tmp_path / "small.json").write_text(json.dumps(CONFIGS["bert-base"] | sizes), "utf-16")
    (tmp_path / "peer.toml").write_text(PEER.format(model='"small"', rates="embed = 50"))
    monkeypatch.setitem(WORKLOADS, "embed", replace(WORKLOADS["embed"], lengths=[(40, 0)] * 3))
    files = ("--shape", tmp_path / "small.json", "--peer", tmp_path / "peer.toml")
    (report,) = bench("embed", *files, "--device", "cpu", "--dtype", "float32")
    assert (report["num_prompt_tokens"], report["unit"]) == (120, "prompt tokens/s")
    assert report["ratios"] == {"other": pytest.approx(report["rate"] / 50)}
    assert report["peer_notes"] == {"other": "1.0"}


def test_a_peer_counts_only_for_the_same_setup_and_the_whole_workload(
    bench, plain_server, tmp_path, monkeypatch
):
    monkeypatch.setitem(WORKLOADS, "c8", Workload("c8", [(8, 2)] * 2))
    with Client(plain_server.address) as client:
        text = PEER.format(model=json.dumps(client.model_info().model), rates="c8 = 10")

    def peers(text, *flags):
        (path := tmp_path / "peer.toml").write_text(text)
        (report,) = bench("c8", "--peer", path, "--server", plain_server.address, *flags)
        return report["peer_rates"]

    assert peers(text) == {"other": 10}
    assert peers(text, "--requests", 1) == peers(text, "--concurrency", 1) == {}
    assert peers(text + 'kv_dtype = "fp8"') == peers(text + "num_devices = 2") == {}


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("version = 1", "version = 2", "has version 2, and this release reads version 1"),
        ("version = 1", "", "has no version"),
        ("chat = 5", "chatt = 5", "'chatt' is not a workload"),
        ("chat = 5", 'chat = "5,000"', "results.0.rates.chat"),
        ("chat = 5", "chat = 0", "greater than 0"),
        ("dtype", "dtpye", "results.0.dtpye"),
        ("version = 1", PEER.format(model='"m"', rates="chat = 6"), "two rates for chat"),
    ],
)
def test_a_bad_peer_file_is_refused_with_its_cause(tmp_path, old, new, phrase):
    path = tmp_path / "peer.toml"
    path.write_text(PEER.format(model='"m"', rates="chat = 5").replace(old, new))
    with pytest.raises(BenchError, match=phrase):
        read_peers(path)


@pytest.mark.parametrize("name", SHAPES)
def test_each_named_shape_is_a_config_for_us_and_for_transformers(tmp_path, name):
    (tmp_path / "config.json").write_text(SHAPES[name].config_json)
    _, spec = read_spec(read_config(ModelFiles(str(tmp_path), None)))
    assert spec.num_layers == AutoConfig.from_pretrained(tmp_path).num_hidden_layers


def test_every_named_shape_but_the_largest_has_a_built_in_peer():
    assert SHAPES.keys() - {result.model for result in read_peers(STANDARD_PEERS)} == {"llama-70b"}
