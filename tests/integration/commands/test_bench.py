"""`octavo bench`, as a user types it. No test is timed."""

import asyncio
import json
import threading

import numpy as np
import psutil
import pytest

from octavo import Client
from octavo.bench.driver import Driver, arrival_seconds
from octavo.bench.event_reader import EventReader
from octavo.bench.prompt_file import read_prompts
from octavo.bench.report import summarize
from octavo.bench.selection import add_arrivals, named_workloads
from octavo.bench.turns import pool_settings
from octavo.bench.workloads import WORKLOADS, BenchError, Job, Workload
from octavo.cli.main import app
from octavo.client.completion import Completion, Usage
from tests.support.programs import assert_clear_error, run_octavo
from tests.support.serving import wait_until_idle

LINES = [
    {"prompt": "Café\u2028au lait. " * 12, "max_tokens": 3},
    {"prompt": list(range(40)), "max_tokens": 2, "adapter": None},
    {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1},
]
ROWS = [json.dumps(line, ensure_ascii=False) + "\n" for line in LINES]
TEXT = "".join(ROWS)


def figures(*arguments):
    result = run_octavo("bench", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def prompts(tmp_path):
    return tmp_path / "prompts.jsonl"


def test_variants_are_compared_with_chat(plain_server):
    names = ("chat-streams", "chat-sampled", "chat-events", "chat")
    flags = ("--requests", 1, "--runs", 1, "--server", plain_server.address)
    streams, sampled, events, chat = figures(*names, *flags)
    assert (chat["workload"], chat["num_requests"], chat["ratios"]) == ("chat", 1, {})
    assert events["num_kv_events"] > 0 and chat["num_kv_events"] is None
    for variant in (streams, sampled, events):
        assert variant["num_output_tokens"] == chat["num_output_tokens"] == 64
        assert variant["ratios"] == {"chat": pytest.approx(variant["rate"] / chat["rate"])}


def test_a_reader_that_lags_counts_every_event(plain_server):
    address = plain_server.address
    wait_until_idle(address)
    with Client(address) as client, EventReader(address) as timely, EventReader(address) as late:
        process = psutil.Process(late._process.pid)
        process.suspend()
        try:
            client.generate([5], max_tokens=200, ignore_eos=True, tenant="lagging")
            wait_until_idle(address)
        finally:
            # It wakes to find that it has been told to stop.
            threading.Timer(0.1, process.resume).start()
    assert late.num_events == timely.num_events >= 200 // 16


def test_turns_needs_a_host_pool(plain_server):
    with pytest.raises(BenchError, match="needs a server with --kv-host-bytes"):
        app(["bench", "turns", "--server", plain_server.address], standalone_mode=False)


def test_the_pools_of_turns_follow_its_conversations():
    turns = WORKLOADS["turns"]
    assert turns.max_length == 4096 + 6 * (64 + 32) == 292 * 16
    assert pool_settings(turns, {})["kv_blocks"] == 16 * 292
    assert pool_settings(turns.shortened(8), {"tokens_per_block": 64})["kv_blocks"] == 2 * 73


def test_a_sweep_of_fixed_lengths_is_drawn(plain_server, tmp_path):
    lengths = ("--input-tokens", 20, "--output-tokens", 4, "--requests", 5)
    arrivals = ("--rate", 200, "--rate", 50, "--load", 0.8)
    plot = tmp_path / "sweep.png"
    at_once, *sweep = figures(*lengths, *arrivals, "--plot", plot, "--server", plain_server.address)
    assert at_once["arrival_rate"] is None
    expected = sorted([50, 200, 0.8 * at_once["request_rate"]])
    assert [report["arrival_rate"] for report in sweep] == pytest.approx(expected)
    for report in (at_once, *sweep):
        assert (report["num_prompt_tokens"], report["num_output_tokens"]) == (100, 20)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("part", "num_outputs"), [(slice(2), 5), (slice(1, None), 3)])
def test_no_run_of_a_file_gains_from_the_one_before(
    chat_server, chat_client, prompts, part, num_outputs
):
    """The text and the chat go apart: within a run, one could reuse the other's first token."""
    prompts.write_text("".join(ROWS[part]), "utf-16", newline="\r\n")
    (report,) = figures("--prompts", prompts, "--server", chat_server.address)
    lengths = [len(chat_client.tokenize(it.get("prompt") or it["messages"])) for it in LINES[part]]
    assert (report["num_prompt_tokens"], report["num_output_tokens"]) == (sum(lengths), num_outputs)
    assert report["num_cached_tokens"] == [0, 0]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [('{"prompt": [999]}', "ids must be"), ('{"prompt": [1], "adapter": "absent"}', "absent")],
)
def test_a_line_that_the_server_refuses_is_named(plain_server, prompts, line, phrase):
    prompts.write_text(f'{{"prompt": [1]}}\n\n{line}\n')
    result = run_octavo("bench", "--prompts", prompts, "--server", plain_server.address)
    assert_clear_error(result, f"{prompts}, line 3: ", phrase)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\t\n"], ids=repr)
def test_files_read_alike_however_they_were_saved(prompts, encoding, newline):
    prompts.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert [job[:3] for job in read_prompts(prompts)] == [
        (line.get("prompt") or line["messages"], line["max_tokens"], None) for line in LINES
    ]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        (b'{"prompt": "a",}', "one JSON object"),
        (b'["a"]', "one JSON object"),
        (b"[" * 100_000, "JSON"),
        (b'{"prompt": "caf\xe9"}', "save the file as UTF-8"),
        (b'{"prompt": "a", "prompt": "b"}', "given twice"),
        (b'{"prompt": "a", "temperature": 1}', '"temperature" is not a key'),
        (b'{"prompt": "a", "messages": []}', "either prompt or messages"),
        (b'{"max_tokens": 1}', "either prompt or messages"),
        (b'{"prompt": ""}', "prompt must be"),
        (b'{"prompt": [1, true]}', "prompt must be"),
        (b'{"messages": [{"role": "user"}]}', "messages must be"),
        (b'{"prompt": "a", "max_tokens": 0}', "max_tokens must be"),
        (b'{"prompt": "a", "max_tokens": 1.5}', "max_tokens must be"),
        (b'{"prompt": "a", "adapter": []}', "adapter must be"),
    ],
    ids=lambda value: str(value[:40]),
)
def test_a_bad_line_is_named(prompts, line, phrase):
    prompts.write_bytes(b'\xef\xbb\xbf{"prompt": "a"}\r\n\r\n' + line)
    with pytest.raises(BenchError, match=f"line 3: .*{phrase}"):
        read_prompts(prompts)


@pytest.mark.parametrize(
    "limit", ["octavo_api.json_lines.MAX_FILE_BYTES", "octavo.bench.prompt_file.MAX_REQUESTS"]
)
def test_a_file_over_a_limit_is_refused(prompts, monkeypatch, limit):
    prompts.write_text(TEXT, "utf-8")
    monkeypatch.setattr(limit, 2)
    with pytest.raises(BenchError, match=r"larger than the limit|at most 2 prompts"):
        read_prompts(prompts)


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("", "name a workload"),
        ("chat@x", "must be a number"),
        ("chat --rate 0", "--rate must be"),
        ("chat --load nan", "--load must be"),
        ("single --rate 1", "--rate needs more than one request"),
        ("chat single@0.5", "single@0.5 needs more than one request"),
        ("chat --requests 513", "only shortens"),
        ("chat --output-tokens 4", "--output-tokens needs"),
        ("--input-tokens 4", "--input-tokens needs"),
        ("--prompts prompts.jsonl --input-tokens 4", "not both"),
        ("--prompts prompts.jsonl", "line 1: the standard model takes only token ids"),
        ("--prompts absent.jsonl", "cannot read absent.jsonl"),
        ("agents", "give --trace"),
        ("--trace prompts.jsonl", "line 1: timestamp: Field required"),
        ("--trace a --prompts b", "not both"),
        ("--trace a --trace-speed 0", "--trace-speed must be"),
        ("chat --trace-turns 2", "need --trace"),
        ("chat --concurrency 2 --rate 1", "not both"),
        ("chat --shape llama-9b", "or one of: llama-8b"),
        ("chat --shape prompts.jsonl", "cannot read prompts.jsonl"),
        ("chat --shape llama-8b --model m", "not both"),
        ("mixed --shape llama-8b", "needs real weights"),
        ("chat --peer absent.toml", "cannot read absent.toml"),
        ("chat --plot a.svg", "ends in .png"),
        ("chat --plot absent/a.png", "cannot write"),
        ("chat --only attention", "--only is for"),
        ("chat kernels", "kernels runs alone"),
        ("kernels --rate 1", "--rate has no effect"),
        ("planner --kv-blocks 8", "--kv-blocks has no effect"),
        ("quote chat", "quote cannot join chat"),
        ("quote@0.5", "takes no load"),
        ("write --requests 1", "--requests has no effect"),
        ("quote --speculation off", "needs a server that drafts"),
        ("write --concurrency 2", "--concurrency has no effect"),
    ],
)
def test_nonsense_is_refused_before_a_server_starts(prompts, monkeypatch, command, phrase):
    prompts.write_text(TEXT, "utf-8")
    monkeypatch.chdir(prompts.parent)
    monkeypatch.delenv("OCTAVO_SERVER", raising=False)
    with pytest.raises(BenchError, match=phrase):
        app(["bench", *command.split()], standalone_mode=False)


def test_a_workload_can_have_loads_of_its_own():
    chosen = add_arrivals(named_workloads(["chat@0.8", "prefix", "single", "chat"]), [], [0.5])
    assert {w.name: w.loads for w in chosen} == {"chat": (0.5, 0.8), "prefix": (0.5,), "single": ()}


def test_arrivals_are_poisson_at_the_rate():
    gaps = np.diff(arrival_seconds(4000, 50))
    assert gaps.mean() == pytest.approx(0.02)
    assert gaps.std() == pytest.approx(0.02, rel=0.1)


def test_a_coalesced_piece_counts_as_one_gap(plain_server, monkeypatch):
    async def stream(self, prompt, **options):
        assert options["top_k"] == 5
        for count in (1, 9):
            yield Completion("", [0] * count, [])
        yield Completion(usage=Usage(1, 0, 10))

    monkeypatch.setattr("octavo.AsyncClient.stream", stream)
    workload = Workload("made up", [(1, 10)], options={"top_k": 5}, is_multiplexed=False)
    with asyncio.Runner() as runner:
        run = Driver(runner, plain_server.address).time_run(workload, [Job([1], 10)])
    report = summarize(workload, "", "", [run])
    assert report.gap_ms["p99"] == pytest.approx(9 * report.mean_token_ms)


def test_the_planner_is_timed_with_a_full_batch_and_a_full_pool():
    rows = figures("planner", "--only", "on, 500 queued, 50k")
    assert [row["case"] for row in rows] == ["adapters on, 500 queued, 50k blocks"]
    assert rows[0]["num_rows"] > 240
    assert rows[0]["num_cached_blocks"] > 49_000
    assert rows[0]["step_us"] > 0


def test_every_kernel_is_timed_against_a_ceiling():
    report = figures("kernels", "--device", "cpu")
    rows = report["kernels"]
    assert report["device"] == "CPU"
    kinds = ("uneven", "sharing on", "cached", "rope", "RMSNorm", "SiLU", "LoRA", "top-k", "head")
    for kind in kinds:
        assert any(kind in row["kernel"] for row in rows)
    assert {row["ceiling"] for row in rows} <= {"copy", "matmul", "attention"}
    for row in rows:
        assert row["ceiling_share"] == pytest.approx(row["ceiling_us"] / row["call_us"])
