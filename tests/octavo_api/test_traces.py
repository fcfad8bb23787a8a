"""Both trace formats, and the prompts that are made from their block ids."""

import gzip
import json

import pytest

from octavo_api.traces import cacheable_tokens, read_trace

MOONCAKE = [
    {"timestamp": 9500, "input_length": 1100, "output_length": 0, "hash_ids": [0, 1, 5]},
    {"timestamp": 7000, "input_length": 1030, "output_length": 4, "hash_ids": [0, 1, 2]},
    {"timestamp": 9500, "input_length": 1030, "output_length": 2, "hash_ids": [0, 1, 2]},
    # Its blocks have been seen, but after another prefix.
    {"timestamp": 9600, "input_length": 1024, "output_length": 2, "hash_ids": [1, 0]},
]
AGENT = {
    "block_size": 8,
    "tool_tokens": 3,
    "requests": [
        {"t": 0, "think_time": 0, "in": 20, "out": 3, "hash_runs": [[1, 2]]},
        {"t": 9, "think_time": 2.5, "in": 35, "out": 1, "hash_runs": [[1, 4]]},
        {"t": 13, "think_time": None, "in": 44, "out": 2, "hash_runs": [[1, 3], [5, 2]]},
    ],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace"


def jsonl(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


def num_shared(first, second):
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))


def requests_of(path, entries):
    path.write_bytes(jsonl(entries))
    return [request for turns in read_trace(path) for request in turns]


def test_mooncake_requests_come_in_order_of_arrival_from_time_zero(path):
    requests = requests_of(path, MOONCAKE)
    assert [it.line for it in requests] == [2, 1, 3, 4]
    assert [it.arrival_seconds for it in requests] == pytest.approx([0, 2.5, 2.5, 2.6])
    assert [it.num_output_tokens for it in requests] == [4, 1, 2, 2]


def test_a_turn_with_no_think_time_waits_as_long_as_it_did_in_the_trace(path):
    assert [it.think_seconds for it in requests_of(path, [AGENT])] == [0, 2.5, 4]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (MOONCAKE, [0, 1024, 1029, 0]),
        ([AGENT, AGENT], [0, 16, 24] * 2),
        ([AGENT | {"hash_id_scope": "global"}] * 2, [0, 16, 24, 16, 32, 40]),
    ],
)
def test_prompts_share_just_the_prefixes_that_count_as_cacheable(path, entries, expected):
    requests = requests_of(path, entries)
    assert list(cacheable_tokens(requests)) == expected
    prompts = [it.prompt(1 << 30) for it in requests]
    assert list(map(len, prompts)) == [it.num_prompt_tokens for it in requests]
    shared = [
        max((num_shared(prompt[:-1], other) for other in prompts[:index]), default=0)
        for index, prompt in enumerate(prompts)
    ]
    assert shared == expected
    assert not set(prompts[0]) & set(requests[0].prompt(1 << 30, seed=1))


def test_a_gzipped_trace_reads_alike_whatever_its_name(path):
    expected = requests_of(path, [AGENT])
    path.write_bytes(gzip.compress(jsonl([AGENT]).decode().encode("utf-16")))
    assert read_trace(path) == [tuple(expected)]


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (b"\n", "holds no requests"),
        (gzip.compress(jsonl(MOONCAKE))[:-12], "cannot unzip"),
        (gzip.compress(b"\n" * 2000), "larger than the limit"),
        (jsonl([AGENT, {"prompt": "a"}]), "line 2: timestamp: Field required"),
        (jsonl([MOONCAKE[0] | {"input_length": 48}]), "names 3 blocks of 512 tokens"),
        (jsonl([MOONCAKE[0] | {"timestamp": float("nan")}]), "line 1: timestamp"),
        (jsonl([AGENT | {"block_size": 4}]), "requests.0.hash_runs names 2 blocks of 4"),
        (jsonl([AGENT | {"requests": [{"t": 0, "requests": []}]}]), "requests.0.in: Field"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_trace_is_refused_with_its_cause(path, monkeypatch, data, phrase):
    monkeypatch.setattr("octavo_api.json_lines.MAX_FILE_BYTES", 1000)
    path.write_bytes(data)
    with pytest.raises(ValueError, match=phrase):
        read_trace(path)
