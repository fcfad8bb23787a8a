import pytest
import torch
import torch.nn.functional as F

from gpu_worker.quantization.matrices import make_matrix
from octavo_kernels.moe.epilogue import SWIGLU, Epilogue
from octavo_kernels.moe.reference import experts
from octavo_kernels.runtime.tensors import PADDING, LoraLayer
from tests.kernels.gemm.test_quantized import WEIGHT_ONLY, exact_weight, random_codes
from tests.support.lora import fill_pool

# Padding holds NaN, and the interpreter computes with NumPy.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(("count", "k", "is_normalized"), [(8, 2, True), (60, 7, False)])
def test_the_choice_is_the_softmax_top_k(kernels, device, dtype, count, k, is_normalized):
    logits = torch.randn(4, count, device=device, dtype=dtype)
    logits[1], logits[3] = 0.5, torch.nan
    ids, shares = kernels.choose_experts(logits, k, is_normalized)
    expected = experts.choose_experts(logits[:3], k, is_normalized)
    torch.testing.assert_close((ids[:3], shares[:3]), expected)
    assert ids[3].tolist() == [*range(k)] and shares[3].isnan().all()


@pytest.mark.parametrize(
    ("num_tokens", "count", "k", "hidden", "width"),
    [(1, 12, 3, 128, 64), (30, 12, 3, 40, 24), (300, 3, 2, 72, 136)],
)
def test_each_token_gets_its_own_experts_sum(
    kernels, reference, device, dtype, num_tokens, count, k, hidden, width
):
    x = torch.randn(num_tokens, hidden, device=device, dtype=dtype)
    gate_up = torch.randn(count, 2 * width, hidden).to(x) / hidden**0.5
    down = torch.randn(count, hidden, width).to(x) / width**0.5
    # The first expert is every token's, and the second is nobody's.
    bias = torch.tensor([9, -9, *[0] * (count - 2)])
    ids = (torch.randn(num_tokens, count) + bias).topk(k).indices.to(device)
    shares = torch.rand(num_tokens, k, device=device)
    gate, up = torch.einsum("ti,tkoi->tko", x.float(), gate_up.float()[ids]).chunk(2, dim=2)
    expected = torch.einsum("tki,tkoi,tk->to", F.silu(gate) * up, down.float()[ids], shares)

    owners = torch.zeros(num_tokens, dtype=torch.int32, device=device)
    owners[5::7], x[5::7], shares[5::7], expected[5::7] = PADDING, torch.nan, torch.nan, 0
    ids[9::11], expected[9::11] = torch.tensor([1 << 40, -3, count][:k], device=device), 0
    x[3:4], expected[3:4] = torch.nan, torch.nan
    for each in (kernels, reference):
        routing = each.group_by_expert(ids, owners, count, dtype)
        inner = each.grouped_matmul(x, gate_up.flatten(0, 1), routing, Epilogue(activation=SWIGLU))
        y = each.grouped_matmul(inner, down.flatten(0, 1), routing, Epilogue())
        mixed = each.mix_experts(y, shares, routing)
        bound = 1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(mixed.float(), expected, atol=bound, rtol=bound, equal_nan=True)


def check_quantised_experts(kernels, reference, codes, dtype, count, num_tokens, is_gated):
    device, k, weight = codes.values.device, 2, make_matrix(codes, dtype).weight
    x = torch.randn(num_tokens, weight.num_inputs, device=device, dtype=dtype)
    ids = torch.rand(num_tokens, count, device=device).topk(k).indices
    everything = (x.double() @ exact_weight(codes).double().T).unflatten(1, (count, -1))
    expected = everything.take_along_dim(ids[..., None], 1).flatten(0, 1)
    if is_gated:
        gate, up = expected.chunk(2, dim=1)
        expected = F.silu(gate) * up
    owners = torch.zeros(num_tokens + 1, dtype=torch.int32, device=device)
    owners[-1] = PADDING
    x, ids = F.pad(x, (0, 0, 0, 1), value=torch.nan), F.pad(ids, (0, 0, 0, 1))
    for each in (kernels, reference):
        routing = each.group_by_expert(ids, owners, count, dtype)
        y = each.quantized_grouped_matmul(
            x, weight, routing, Epilogue(activation=SWIGLU if is_gated else None)
        )[:-k]
        errors = (y - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < max(2 * torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize(("kind", "inputs", "group", "has_zeros"), WEIGHT_ONLY)
def test_each_pair_is_multiplied_by_its_quantised_expert(
    kernels, reference, device, dtype, kind, inputs, group, has_zeros
):
    codes = random_codes(device, kind, 3 * 72, inputs, group, has_zeros)
    check_quantised_experts(kernels, reference, codes, dtype, 3, 4, is_gated=has_zeros)


@pytest.mark.parametrize(("kind", "group"), [("int8", None), ("int4", 128)])
@pytest.mark.parametrize("num_tokens", [40, 200])
def test_quantised_experts_with_many_tokens_each(
    kernels, reference, device, kind, group, num_tokens
):
    half = torch.bfloat16 if device.type == "cuda" else torch.float16
    codes = random_codes(device, kind, 3 * 136, 1024 if device.type == "cuda" else 256, group)
    check_quantised_experts(kernels, reference, codes, half, 3, num_tokens, is_gated=True)


@pytest.mark.parametrize(("num_tokens", "is_by_token"), [(4, False), (60, True)])
def test_each_pair_gets_its_adapters_change_to_its_expert(
    kernels, reference, device, dtype, num_tokens, is_by_token
):
    count, k, inputs, widths, ranks = 3, 2, 48, (24, 40), [(2, 19), (0, 5)]
    pages = torch.full((20, 1024), torch.nan, dtype=dtype, device=device)
    stacked = [[count * rank for rank in own] for own in ranks]
    pool, weights = fill_pool(pages, [(inputs, width) for width in widths], stacked)
    pool.directory[..., 0] //= count
    ids = torch.rand(num_tokens, count, device=device).topk(k).indices
    slots = torch.tensor([1, -1, 0, 1, *[0] * 53, 1, -1, 0][:num_tokens], device=device).int()
    owners = torch.zeros_like(slots)
    owners[3] = PADDING
    x = torch.randn(num_tokens * (1 if is_by_token else k), inputs).to(pages)
    y = torch.randn(num_tokens * k, sum(widths)).to(pages)

    expected = y.double()
    for (slot, module), (a, b, _) in weights.items():
        changes = torch.einsum(
            "oer,eri->eoi", b.unflatten(1, (count, -1)), a.view(count, -1, inputs)
        )
        pairs = ((slots == slot) & (owners >= 0)).repeat_interleave(k).nonzero()[:, 0]
        own_x = x[pairs // k if is_by_token else pairs].double()
        change = torch.einsum("poi,pi->po", changes[ids.flatten()[pairs]], own_x)
        expected.split(widths, dim=1)[module][pairs] += change

    for each in (kernels, reference):
        routing = each.group_by_expert(ids, owners, count, dtype)
        out, batch = y.clone(), each.route_lora(pool, slots, routing)
        each.bind_lora(batch)(LoraLayer(0, inputs, widths, 32, None), x, out)
        errors = (out - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < max(2 * torch.finfo(dtype).eps, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [2, 200, 3000])
def test_many_experts_past_32_bit_offsets(kernels, reference, device, num_tokens):
    weight = torch.empty(256 * 4352, 2048, dtype=torch.bfloat16, device=device).normal_(0, 0.02)
    x = torch.randn(num_tokens, 2048).to(weight)
    ids = (torch.rand(num_tokens, 256) + (torch.arange(256) == 255)).topk(8).indices.to(device)
    owners, results = torch.zeros(num_tokens, dtype=torch.int32, device=device), []
    for each in (kernels, kernels, reference):
        routing = each.group_by_expert(ids, owners, 256, x.dtype)
        results.append(each.grouped_matmul(x, weight, routing, Epilogue(activation=SWIGLU)).float())
    assert torch.equal(results[0], results[1])
    assert ((results[0] - results[2]).norm(dim=1) / results[2].norm(dim=1)).max() < 1e-2
