"""`python -m octavo_kernels.aot`, on the few kernels that differ most among cards."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import octavo_kernels


def run_aot(cache, *arguments, package=None):
    env = os.environ | {"TRITON_CACHE_DIR": str(cache), "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "octavo_kernels.aot", "--jobs", "1", *arguments]
    return subprocess.run(command, env=env, cwd=package, capture_output=True, text=True)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """The command's result, and the PTX of each matmul by kernel and target."""
    pytest.importorskip("triton")
    cache = tmp_path_factory.mktemp("cache")
    cases = ["--only", "W8A8", "--only", "static scale", "--only", "INT8 weights, float16"]
    result = run_aot(cache, "--target", "sm_89", "--target", "sm_100", *cases)
    texts = {}
    for path in cache.glob("*/*_matmul_kernel.ptx"):
        target = re.search(r"\.target (sm_\d+)", text := path.read_text())[1]
        texts.setdefault((path.stem, target), []).append(text)
    return result, texts


def test_a_case_reaches_every_kernel_and_the_quantised_matmuls_compile(compiled):
    result, _ = compiled
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    assert re.findall(r"(sm_\d+): [1-9].* 0 failed", result.stdout) == ["sm_89", "sm_100"]


@pytest.mark.parametrize("kernel", ["_scaled_matmul_kernel", "_dequantizing_matmul_kernel"])
def test_blackwells_pipelined_loops_do_not_release_the_next_kernel(compiled, kernel):
    """Triton 3.9 would compile that, and 3.6 to 3.8 cannot."""
    assert all("launch_dependents" not in text for text in compiled[1][kernel, "sm_100"])


@pytest.mark.parametrize("kernel", ["_scaled_matmul_kernel", "_dequantizing_matmul_kernel"])
def test_a_card_without_tma_loads_its_tiles_16_bytes_at_a_time(compiled, kernel):
    for text in compiled[1][kernel, "sm_89"]:
        assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", text)
        assert not re.search(r"ld\.global\S*\.[bus]8\b", text)


def test_a_forgotten_kernel_and_one_too_large_for_its_card_fail(tmp_path):
    copy = tmp_path / "octavo_kernels"
    shutil.copytree(Path(octavo_kernels.__file__).parent, copy)
    (copy / "gemm/new.py").write_text("import triton\n@triton.jit\ndef _new_kernel(): pass\n")
    with (copy / "gemm/quantized.py").open("a") as file:
        file.write("_MODEST_TILE = Tile(64, 64, 256, 4, 5)\n")
    result = run_aot(tmp_path / "cache", "--target", "sm_89", "--only", "W8A8", package=tmp_path)
    assert result.returncode == 1
    failures = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
    assert len(failures) == 2, result.stdout + result.stderr[-2000:]
    assert re.search(r"gemm\.new\._new_kernel: no case", failures[0])
    assert re.search(r"_scaled_matmul_kernel .* shared memory, of 101376", failures[1])
