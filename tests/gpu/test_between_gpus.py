"""What one card can show of the paths between GPUs: CUDA IPC, and NCCL as a group of one."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from octavo.bench.shapes import STANDARD_CONFIG, STANDARD_KV_BYTES_PER_TOKEN
from tests.support.disaggregation import start_pair
from tests.support.gpu import DEVICE
from tests.support.serving import random_prompts

pytestmark = pytest.mark.gpu

PROMPT_TOKENS = 4096
SETTINGS = {"device": DEVICE, "dtype": "bfloat16", "random_weights": True, "kv_blocks": 2048}
SETTINGS |= {"max_model_len": 8192, "max_batch_size": 8}


def test_a_prompts_kv_moves_between_two_workers_and_changes_no_output(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(STANDARD_CONFIG))
    flags = [f"--{name.replace('_', '-')}={it}" for name, it in SETTINGS.items() if it is not True]
    flags += [
        "--random-weights",
        "--no-adapters",
        "--kv-transport=cuda-ipc",
        "--kv-host-bytes",
        64 << 20,
    ]
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": True}
    # Pacing would cut the same prompt differently on each worker, which changes its rounding.
    with start_pair(tmp_path, *flags, is_proxied=False, planning=("--step-target-ms", 0)) as pair:
        # The first transfer also maps the other worker's pool.
        for seed in range(5):
            (prompt,) = random_prompts([PROMPT_TOKENS], STANDARD_CONFIG["vocab_size"], seed)
            before = pair.status("generation")
            pieces = [(it, time.perf_counter()) for it in pair.client.stream(prompt, **options)]
            after = pair.status("generation")
            times = [at for piece, at in pieces for _ in piece.token_ids]
            num_bytes = after.transfer_bytes - before.transfer_bytes
            seconds = after.transfer_seconds - before.transfer_seconds
            with capsys.disabled():
                print(
                    f"\n{num_bytes >> 20} MiB of KV at {num_bytes / seconds / 1e9:.1f} GB/s; the "
                    f"second token followed the first by {1000 * (times[1] - times[0]):.1f} ms"
                )
            expected = pair.ordinary(prompt, **options)
            assert num_bytes == PROMPT_TOKENS * STANDARD_KV_BYTES_PER_TOKEN
            assert [i for it, _ in pieces for i in it.token_ids] == expected.token_ids
            logprobs = [logprob for it, _ in pieces for logprob in it.logprobs]
            assert logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        # The host pools are too small to have carried a prompt.
        assert after.num_failed_transfers == 0


def test_nccl_runs_inside_graphs_as_a_group_of_one(tmp_path):
    config = STANDARD_CONFIG | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = json.dumps(SETTINGS | {"kv_host_bytes": 0, "step_target_ms": 0})
    command = (sys.executable, "-m", "tests.support.group_of_one", tmp_path, settings)
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads(run.stdout.splitlines()[-1])
    print({name: report[name] for name in ("backend", "at_start", "in_steps")})
    for (ids, logprobs), (own_ids, own) in zip(report["alone"], report["group"], strict=True):
        assert (own_ids, own) == (ids, pytest.approx(logprobs, abs=1e-3))
    assert report["backend"] == "nccl"
    assert report["at_start"]["captured all_reduce"] > 0
    # Every step broadcasts its picks. Outside a graph, it would also make five all-reduces.
    assert report["in_steps"].get("all_reduce", 0) < report["in_steps"]["broadcast"]
