import pytest
import torch

from octavo_kernels.runtime.hardware import (
    MATVEC_TOKEN_COUNTS,
    THIN_TOKEN_COUNTS,
    count_sms,
    is_hopper,
)


def check_matmul(matmul, device, dtype, tokens, inputs, outputs, has_bias):
    x = torch.randn(tokens, inputs, device=device, dtype=dtype)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(x)
    bias = torch.randn(outputs).to(x) if has_bias else None
    expected = x.double() @ weight.double().T + (bias.double() if has_bias else 0)
    buffer = x.new_full((tokens + 1, outputs), torch.nan)
    for out in (None, buffer[:tokens]):
        torch.testing.assert_close(matmul(x, weight, bias, out), expected.to(dtype))
    assert not buffer[:tokens].isnan().any() and buffer[tokens].isnan().all()


@pytest.fixture
def half(device):
    """The type for the thin matmul, whose tiles are sized for Hopper and 16 bits."""
    if device.type == "cuda" and not is_hopper(device):
        pytest.skip("needs Hopper")
    return torch.bfloat16 if device.type == "cuda" else torch.float16


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "has_bias"),
    [
        (1, 4096, 12, False),
        (2, 576, 7, True),
        (1, 5000, 9, True),
        (2, 48, 1, False),
        (7, 2880, 6, True),
    ],
)
def test_matvec_matches_the_formula(device, dtype, tokens, inputs, outputs, has_bias):
    from octavo_kernels.gemm.matvec import matvec

    check_matmul(matvec, device, dtype, tokens, inputs, outputs, has_bias)


@pytest.mark.parametrize("tokens", [3, 8, 9, 16, 17, 32])
@pytest.mark.parametrize(
    ("inputs", "outputs_per_sm", "has_bias"),
    [(4096, 32, False), (48, 1, True), (2576, 45, True), (576, 131, False)],
)
def test_thin_matmul_matches_the_formula(device, half, tokens, inputs, outputs_per_sm, has_bias):
    from octavo_kernels.gemm.thin_matmul import thin_matmul

    outputs = outputs_per_sm * count_sms(device)
    check_matmul(thin_matmul, device, half, tokens, inputs, outputs, has_bias)


@pytest.mark.parametrize("tokens", [5, 12, 27])
def test_thin_matmul_keeps_tokens_apart_and_repeats(device, half, tokens):
    from octavo_kernels.gemm.thin_matmul import thin_matmul

    x = torch.randn(tokens, 1104, device=device, dtype=half)
    weight = torch.randn(70, 1104).to(x)
    first = thin_matmul(x, weight, None, None)
    # A graph's padding may hold anything.
    x[-1] = torch.nan
    assert torch.equal(thin_matmul(x, weight, None, None)[:-1], first[:-1])


@pytest.mark.gpu
def test_linear_compiles_nothing_after_warm_up(device, half, monkeypatch):
    import triton

    from octavo_kernels.gemm.dense import linear
    from octavo_kernels.runtime.precompile import precompile

    shapes = [(outputs, 272) for outputs in (100, 4000, 6000, 20000)] + [(520, 1024), (512, 2048)]
    weights = [torch.randn(shape, device=device, dtype=half) for shape in shapes]

    def warm_up():
        for tokens in MATVEC_TOKEN_COUNTS:
            for weight in weights:
                linear(weight[:tokens], weight, None, None)

    precompile(warm_up, device)
    warm_up()
    compiles = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **it: compiles.append(it))
    for tokens in range(THIN_TOKEN_COUNTS[-1] + 2):
        for outputs, inputs in shapes:
            check_matmul(linear, device, half, tokens, inputs, outputs, has_bias=False)
    assert not compiles
