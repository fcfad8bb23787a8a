"""Warm-up launches every variant of every kernel that an H200 would need. No GPU is used."""

import json
import os
import subprocess
import sys

import pytest

from octavo.bench.shapes import SHAPES

# Each has a model's shape, a worker's settings, and a kernel that shows which path was taken.
CASES = {
    "adapters": ("llama-8b", {"adapters": True}, "lora.hopper._fused_kernel"),
    "int4": ("llama-8b", {"quantization": "int4"}, "four_bit_matmul._four_bit_matmul_kernel"),
    "fp8": ("llama-8b", {"quantization": "fp8"}, "hopper_matmul._matmul_kernel"),
    "experts": ("deepseek-v2-lite", {}, "hopper_grouped._grouped_kernel"),
}
SETTINGS = {"adapters": False, "max_model_len": 4096, "max_batch_tokens": 4096}


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    pytest.importorskip("triton")
    workers = []
    for shape, settings, _ in CASES.values():
        folder = tmp_path_factory.mktemp("model")
        config = json.loads(SHAPES[shape].config_json) | {"num_hidden_layers": 2}
        (folder / "config.json").write_text(json.dumps(config))
        workers.append((str(folder), SETTINGS | settings))
    command = [sys.executable, "-m", "tests.support.simulated_card", json.dumps(workers)]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, env=env, text=True)
    return dict(zip(CASES, map(json.loads, output.splitlines()), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_no_kernel_is_first_launched_after_warm_up(launches, case):
    assert any(name.endswith(CASES[case][2]) for name in launches[case]["warm"])
    assert launches[case]["late"] == []
