import pytest
import torch

from octavo_kernels.elementwise.reference.norm import add_layer_norm
from octavo_kernels.runtime.tensors import PADDING, HeadNorm


def cloned(*values):
    return [value.clone() if isinstance(value, torch.Tensor) else value for value in values]


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("width", [576, 4096])
def test_add_rms_norm(kernels, reference, device, dtype, width, has_residual):
    x, residual = torch.randn(2, 5, width, device=device, dtype=dtype)
    arguments = (x, residual if has_residual else None, torch.randn(width).to(x), 0.1)
    torch.testing.assert_close(
        kernels.add_rms_norm(*cloned(*arguments)), reference.add_rms_norm(*cloned(*arguments))
    )


@pytest.mark.parametrize(("num_outputs", "has_branch"), [(3, False), (1, True)])
def test_sandwich_norm(kernels, reference, device, dtype, num_outputs, has_branch):
    x, other, residual = torch.randn(3, 5, 576, device=device, dtype=dtype)
    weights = torch.randn(3 + num_outputs, 576, device=device)
    branch, results = (other, weights[1:3]) if has_branch else None, []
    for implementation in (kernels, reference):
        own = residual.clone()
        out = implementation.sandwich_norm(x, weights[0], own, 0.7, weights[3:], 0.1, branch)
        results.append((out, own))
    torch.testing.assert_close(*results)


def test_add_layer_norm(kernels, device, dtype):
    x, residual = 3 + torch.randn(2, 5, 576, device=device, dtype=dtype)
    arguments = (x, residual, *torch.randn(2, 576).to(x), 0.1)
    torch.testing.assert_close(
        kernels.add_layer_norm(*cloned(*arguments)), add_layer_norm(*cloned(*arguments))
    )


@pytest.mark.parametrize("name", ["gated_silu", "gated_gelu"])
@pytest.mark.filterwarnings("ignore:overflow")  # the interpreter's exp; the sigmoid is then 0
def test_gated_activations(kernels, reference, device, dtype, name):
    gate_up = 4 * torch.randn(5, 2 * 1536, device=device, dtype=dtype)
    torch.testing.assert_close(getattr(kernels, name)(gate_up), getattr(reference, name)(gate_up))


def test_sigmoid_gate_takes_columns_of_a_wider_tensor(kernels, reference, device, dtype):
    x = torch.randn(5, 1500, device=device, dtype=dtype)
    gate = (4 * torch.randn(5, 2048, device=device, dtype=dtype))[:, :1500]
    torch.testing.assert_close(
        kernels.sigmoid_gate(x.clone(), gate), reference.sigmoid_gate(x.clone(), gate)
    )


def test_soft_cap_works_in_place_and_keeps_nan(kernels, reference, device, dtype):
    logits = 40 * torch.randn(3, 1500, device=device, dtype=dtype)
    logits[1, 7] = torch.nan
    expected = (30 * (logits.double() / 30).tanh()).to(dtype)
    for implementation in (kernels, reference):
        own = logits.clone()
        implementation.soft_cap(own, 30.0)
        torch.testing.assert_close(own, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "table_shape", "has_norm"),
    [
        (32, 8, 128, (128,), False),
        (9, 3, 24, (24,), True),
        (4, 4, 64, None, False),
        (9, 3, 24, (6,), True),
        (4, 2, 128, (32, 2), False),
        (4, 2, 24, (12, 2), True),
    ],
)
def test_rope_and_write_kv_touches_only_its_places(
    kernels, reference, device, dtype, heads, kv_heads, head_dim, table_shape, has_norm
):
    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    # Other outputs of the same matmul, such as a gate, may come before the queries.
    num_others = 16 * has_norm
    qkv = torch.randn(5, num_others + (heads + 2 * kv_heads) * head_dim, device=device, dtype=dtype)
    pool = torch.randn(4, 3, 2, kv_heads, 16, head_dim).to(qkv)
    cos_sin = table_shape and torch.randn(50, *table_shape, device=device).cos()
    norm = HeadNorm(*(torch.randn(head_dim).to(qkv) for _ in "qk"), 0.1) if has_norm else None
    positions, places = ints(0, 49, 7, 0, 8), ints(0, 62, 17, PADDING, 40)
    results = []
    for implementation in (kernels, reference):
        own_qkv, own_pool = cloned(qkv, pool)
        arguments = (own_qkv[:, num_others:], positions, places, own_pool[:, 1], cos_sin, norm)
        results.append((implementation.rope_and_write_kv(*arguments), own_pool))
    torch.testing.assert_close(*results)
    changed = (results[0][1] != pool).any(dim=(2, 3, 5)).nonzero().tolist()
    assert changed == [[0, 1, 0], [1, 1, 1], [2, 1, 8], [3, 1, 14]]


@pytest.mark.parametrize("parts", ["qkv", "qk", "q"])
def test_rope_with_normed_values_keys_as_values_or_shared_kv(
    kernels, reference, device, dtype, parts
):
    heads, kv_heads, head_dim = 15, 2, 32
    width = (heads + (len(parts) - 1) * kv_heads) * head_dim
    qkv = torch.randn(3, width, device=device, dtype=dtype)
    cache = torch.randn(2, 2, kv_heads, 16, head_dim).to(qkv)
    cos_sin = torch.randn(32, head_dim, device=device).cos()
    norm = HeadNorm(*torch.randn(2, head_dim).to(qkv), 0.1)
    places, results = torch.tensor([3, 17, 30], dtype=torch.int32, device=device), []
    for implementation in (kernels, reference):
        own_qkv, own = cloned(qkv, cache)
        arguments = (own_qkv, places, places, own, cos_sin, norm, parts, True)
        results.append((implementation.rope_and_write_kv(*arguments), own))
    torch.testing.assert_close(*results)
    assert torch.equal(results[0][1], cache) == (parts == "q")
