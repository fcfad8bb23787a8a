from collections import Counter

import pytest
import torch

from gpu_worker.loading.matrix import DenseMatrix
from gpu_worker.quantization.matrices import make_matrix
from octavo_kernels.elementwise.activation_kinds import GEGLU, SWIGLU
from octavo_kernels.runtime.hardware import MATVEC_TOKEN_COUNTS
from tests.kernels.gemm.test_quantized import exact_matmul, random_codes
from tests.kernels.moe.test_experts import activated, worst_error


@pytest.fixture
def half(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float16


def random_matrix(device, dtype, form, outputs, inputs):
    """Returns a matrix, and a function that multiplies by it in float64."""
    if form == "fp8":
        codes = random_codes(device, "fp8", outputs, inputs, quantizes_inputs=True)
        return make_matrix(codes, dtype), lambda x, bias: exact_matmul(codes, x, bias)
    weight = torch.randn(outputs, inputs, device=device, dtype=dtype) * inputs**-0.5
    return DenseMatrix.of(
        weight
    ), lambda x, bias: x.double() @ weight.double().T + (0 if bias is None else bias.double())


def check_gated(matrix, exact, x, bias, activation):
    y = matrix.gated_matmul(x, bias, activation, None)
    # The gate, the up and the result are each rounded at most once.
    limit = 1.5 * torch.finfo(x.dtype).eps
    assert worst_error(y.double(), activated(exact(x, bias), activation)) < limit
    return y


@pytest.mark.parametrize(("form", "activation"), [("plain", GEGLU), ("fp8", SWIGLU)])
def test_a_gated_matmul_applies_the_activation(device, half, form, activation):
    x, bias = torch.randn(5, 48).to(device, half), torch.randn(80).to(device, half)
    check_gated(*random_matrix(device, half, form, 80, 48), x, bias, activation)


@pytest.mark.parametrize("tokens", [40, 208, 320, 641, 1152, 1409, 8192])
@pytest.mark.parametrize(("weight_tiles", "steps"), [(16, 112), (112, 64), (160, 3)])
def test_the_teams_take_every_step_of_every_tile_once(tokens, weight_tiles, steps):
    from octavo_kernels.gemm.hopper_matmul import divide_work

    programs, fields = divide_work(tokens, 128, weight_tiles, steps, 132)
    size, token_jobs, _, whole_jobs, shared_steps, sharing_teams = fields
    assert programs <= 132 and size * token_jobs == -(-tokens // 128)
    assert whole_jobs * steps + shared_steps == token_jobs * weight_tiles * steps
    # A team with an empty share would never hand over the sums that another waits for.
    shares = Counter(((it + 1) * sharing_teams - 1) // shared_steps for it in range(shared_steps))
    assert len(shares) == (sharing_teams if shared_steps else 0) <= programs // size


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "activation", "has_bias", "outputs"),
    [("plain", SWIGLU, False, 35840), ("fp8", SWIGLU, False, 35840), ("plain", GEGLU, True, 16416)],
)
def test_large_gated_matmuls_replay_and_compile_nothing_late(
    device, half, monkeypatch, form, activation, has_bias, outputs
):
    import triton

    matrix, exact = random_matrix(device, half, form, outputs, 1040)
    x = torch.randn(2500, 1040, device=device, dtype=half)
    bias = torch.randn(outputs).to(x) if has_bias else None
    for tokens in (len(x), *MATVEC_TOKEN_COUNTS):
        matrix.gated_matmul(x[:tokens], bias, activation, None)
    compiles = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **it: compiles.append(it))
    for tokens in (3, 33, 48, 65, 128, 144, 208, 240, 257, 320, 641, 896, 1601, 2049, 2500):
        first = check_gated(matrix, exact, x[:tokens], bias, activation)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            repeats = [matrix.gated_matmul(x[:tokens], bias, activation, None) for _ in range(10)]
        graph.replay()
        assert all(torch.equal(repeat, first) for repeat in repeats)
    assert not compiles
