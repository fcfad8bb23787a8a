import pytest
import torch


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "has_bias"),
    [(1, 4096, 12, False), (2, 576, 7, True), (1, 5000, 9, True), (2, 48, 1, False)],
)
def test_matvec_matches_the_formula(device, dtype, tokens, inputs, outputs, has_bias):
    from octavo_kernels.matvec import matvec

    x = torch.randn(tokens, inputs, device=device, dtype=dtype)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(x)
    bias = torch.randn(outputs).to(x) if has_bias else None
    expected = x.double() @ weight.double().T + (bias.double() if has_bias else 0)
    buffer = x.new_full((tokens + 1, outputs), torch.nan)
    for out in (None, buffer[:tokens]):
        torch.testing.assert_close(matvec(x, weight, bias, out), expected.to(dtype))
    assert not buffer[:tokens].isnan().any() and buffer[tokens].isnan().all()
