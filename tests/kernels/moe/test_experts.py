import pytest
import torch
import torch.nn.functional as F

from gpu_worker.quantization.matrices import make_matrix
from octavo_kernels.elementwise.activation_kinds import GEGLU, RELU2, SWIGLU, Activation
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.reference import experts
from octavo_kernels.moe.tiles import Routing
from octavo_kernels.runtime.tensors import PADDING, LoraLayer
from tests.kernels.gemm.test_quantized import WEIGHT_ONLY, exact_weight, random_blocks, random_codes
from tests.support.lora import fill_pool

# Padding holds NaN, and the interpreter computes with NumPy.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CLAMPED = Activation("clamped_swiglu", 1.702, 1.5)


@pytest.fixture
def half(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float16


def activated(y, activation):
    """These are the formulas of transformers' models."""
    if activation == RELU2:
        return F.relu(y) ** 2
    if activation == CLAMPED:
        gate, up = y[..., ::2].clamp(max=1.5), y[..., 1::2].clamp(-1.5, 1.5)
        return (up + 1) * gate * torch.sigmoid(1.702 * gate)
    gate, up = y.chunk(2, dim=-1)
    return (F.silu(gate) if activation == SWIGLU else F.gelu(gate, approximate="tanh")) * up


def worst_error(y, expected):
    return ((y - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize(("count", "k", "is_normalized"), [(8, 2, True), (60, 7, False)])
def test_the_choice_is_the_softmax_top_k(kernels, device, dtype, count, k, is_normalized):
    logits = torch.randn(5, count, device=device, dtype=dtype)
    logits[1], logits[2], logits[4] = 0.0, -logits[2].abs(), torch.nan
    logits[1, 0] = -0.0
    ids, shares = kernels.choose_experts(logits, k, is_normalized)
    expected = experts.choose_experts(logits[:4], k, is_normalized)
    torch.testing.assert_close((ids[:4], shares[:4]), expected)
    assert ids[4].tolist() == [*range(k)] and shares[4].isnan().all()


def test_a_shared_expert_is_every_tokens_last_choice(kernels, reference, device, dtype):
    logits = torch.randn(2, 520, device=device, dtype=dtype)[:, :513]
    scales = torch.rand(512).to(logits)
    top = logits[:, :512].float().softmax(1).sort(descending=True, stable=True)
    chosen, odds = top.indices[:, :10], top.values[:, :10]
    routed = odds / odds.sum(1, keepdim=True) * scales[chosen]
    for each in (kernels, reference):
        ids, shares = each.choose_experts(logits, 10, True, scales, has_shared=True)
        assert torch.equal(ids.long(), F.pad(chosen, (0, 1), value=512))
        torch.testing.assert_close(
            shares, torch.cat((routed, logits[:, 512:].float().sigmoid()), 1)
        )


@pytest.mark.parametrize("activation", [SWIGLU, GEGLU, RELU2, CLAMPED], ids=lambda it: it.kind)
def test_an_activation_by_itself(kernels, reference, device, dtype, activation):
    y = 2 * torch.randn(3, 2200, device=device, dtype=dtype)
    for each in (kernels, reference):
        expected = activated(y.float(), activation).to(dtype)
        torch.testing.assert_close(each.activate(y, activation), expected)


@pytest.mark.parametrize(("num_tokens", "count", "k"), [(3, 40, 5), (100, 64, 4), (600, 257, 2)])
def test_pairs_are_sorted_by_expert_and_cut_into_tiles(
    kernels, reference, device, half, num_tokens, count, k
):
    ids = torch.randint(-1, count + 1, (num_tokens, k), device=device)
    owners = torch.zeros(num_tokens, dtype=torch.int32, device=device)
    ids[:, 0], owners[1::7] = count - 1, PADDING
    own, expected = (
        each.group_by_expert(ids, owners, count, half) for each in (kernels, reference)
    )
    num_tiles, num_members = len(expected.tiles), expected.tiles[:, 2].sum()
    assert torch.equal(own.experts, expected.experts)
    assert torch.equal(own.members[:num_members], expected.members[:num_members])
    assert torch.equal(own.tiles[:num_tiles, :3], expected.tiles[:, :3])
    assert own.counters.tolist() == [num_tiles, 0] and not own.tiles[num_tiles:, 2].any()


@pytest.mark.parametrize(
    ("num_tokens", "count", "k", "hidden", "width", "activation"),
    [
        (1, 12, 3, 128, 64, SWIGLU),
        (30, 12, 3, 40, 24, GEGLU),
        (30, 6, 3, 96, 160, RELU2),
        (300, 3, 2, 96, 144, CLAMPED),
    ],
)
def test_each_token_gets_its_own_experts_sum(
    kernels, reference, device, dtype, num_tokens, count, k, hidden, width, activation
):
    x = torch.randn(num_tokens, hidden, device=device, dtype=dtype)
    up = torch.randn(count, activation.num_operands * width, hidden).to(x) / hidden**0.5
    down = torch.randn(count, hidden, width).to(x) / width**0.5
    up_bias, down_bias = (torch.randn(it.shape[:2]).to(x) / 4 for it in (up, down))
    # The first expert is every token's, and the second is nobody's.
    favour = torch.tensor([9, -9, *[0] * (count - 2)])
    ids = (torch.randn(num_tokens, count) + favour).topk(k).indices.to(device)
    shares = torch.rand(num_tokens, k, device=device)
    inner = torch.einsum("ti,tkoi->tko", x.float(), up.float()[ids]) + up_bias[ids]
    outer = torch.einsum("tki,tkoi->tko", activated(inner, activation), down.float()[ids])
    expected = torch.einsum("tko,tk->to", outer + down_bias[ids], shares)

    owners = torch.zeros(num_tokens, dtype=torch.int32, device=device)
    owners[5::7], x[5::7], shares[5::7], expected[5::7] = PADDING, torch.nan, torch.nan, 0
    ids[9::11], expected[9::11] = torch.tensor([1 << 40, -3, count][:k], device=device), 0
    x[3:4], expected[3:4] = torch.nan, torch.nan
    for each in (kernels, reference):
        routing = each.group_by_expert(ids, owners, count, dtype)
        y = each.grouped_matmul(x, up.flatten(0, 1), routing, Epilogue(up_bias, activation))
        y = each.grouped_matmul(y, down.flatten(0, 1), routing, Epilogue(down_bias, None, shares))
        bound = 1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(y.float(), expected, atol=bound, rtol=bound, equal_nan=True)


def check_matmuls(kernels, weight, exact, dtype, count, ids, activation, is_sorted, bound=None):
    """Checks the weight as a layer's first matmul, and then as its second."""
    (num_tokens, k), exact = ids.shape, exact.double().unflatten(0, (count, -1))
    bias = (torch.randn(exact.shape[:2], device=ids.device) * exact.std() * 4).to(dtype)
    shares, routing = torch.rand(num_tokens, k, device=ids.device), Routing(count, ids.int())
    if is_sorted:
        routing = kernels.group_by_expert(ids, None, count, dtype)
    for num_rows, epilogue in ((1, Epilogue(bias, activation)), (k, Epilogue(bias, None, shares))):
        x = torch.randn(num_tokens, num_rows, exact.shape[2], device=ids.device, dtype=dtype)
        everything = torch.einsum("tki,eoi->tkeo", x.double().expand(-1, k, -1), exact) + bias
        sums = everything.take_along_dim(ids[..., None, None], 2)[:, :, 0]
        if epilogue.activation:
            expected = activated(sums, activation).flatten(0, 1)
        else:
            expected = (sums * shares[..., None]).sum(1)
        y = kernels.grouped_matmul(x.flatten(0, 1), weight, routing, epilogue)
        assert worst_error(y, expected) < (bound or max(2 * torch.finfo(dtype).eps, 1e-5))


def check_quantised(kernels, codes, dtype, num_tokens, activation, is_sorted=True, bound=None):
    """The codes are those of three experts."""
    ids = torch.rand(num_tokens, 3, device=codes.values.device).topk(2).indices
    weight, exact = make_matrix(codes, dtype).weight, exact_weight(codes)
    check_matmuls(kernels, weight, exact, dtype, 3, ids, activation, is_sorted, bound)


@pytest.mark.parametrize(
    ("activation", "inputs"), [(SWIGLU, 1104), (CLAMPED, 40), (RELU2, 64), (GEGLU, 34)]
)
def test_a_few_tokens_need_no_sorting(kernels, reference, device, dtype, activation, inputs):
    weight = torch.randn(4 * 16, inputs, device=device, dtype=dtype) / inputs**0.5
    ids = torch.tensor([[3, 0, 1], [1, 2, 3]], device=device)
    for each in (kernels, reference):
        check_matmuls(each, weight, weight, dtype, 4, ids, activation, is_sorted=False)


@pytest.mark.parametrize(("kind", "inputs", "group", "has_zeros"), WEIGHT_ONLY)
def test_each_pair_is_multiplied_by_its_quantised_expert(
    kernels, reference, device, dtype, kind, inputs, group, has_zeros
):
    codes = random_codes(device, kind, 3 * 64, inputs, group, has_zeros)
    for each in (kernels, reference):
        check_quantised(each, codes, dtype, 4, SWIGLU if has_zeros else CLAMPED)


@pytest.mark.parametrize(
    ("kind", "inputs", "group", "activation"),
    [
        ("mxfp4", 160, 32, CLAMPED),
        ("nvfp4", 96, 16, SWIGLU),
        ("int4", 128, 64, SWIGLU),
        ("int8", 48, 48, RELU2),
        ("fp8", 64, 32, SWIGLU),
    ],
)
def test_one_token_is_multiplied_by_its_quantised_experts(
    kernels, device, half, kind, inputs, group, activation
):
    codes = random_codes(device, kind, 3 * 16, inputs, group, has_zeros=kind == "int4")
    check_quantised(kernels, codes, half, 1, activation, is_sorted=False)


@pytest.mark.parametrize(("kind", "group"), [("int8", None), ("int4", 128), ("mxfp4", 32)])
@pytest.mark.parametrize("num_tokens", [20, 150])
def test_quantised_experts_with_many_tokens_each(kernels, device, half, kind, group, num_tokens):
    outputs, inputs = (352, 1152) if device.type == "cuda" else (72, 256)
    codes = random_codes(device, kind, 3 * outputs, inputs, group)
    check_quantised(kernels, codes, half, num_tokens, SWIGLU)


@pytest.mark.parametrize("num_tokens", [1, 5, pytest.param(250, marks=pytest.mark.gpu)])
def test_experts_in_fp8_blocks(kernels, reference, device, half, num_tokens):
    codes = random_blocks(device, 3 * 256, 384)
    # Rounding the tokens to FP8 moves each by up to 1/16, and a gate multiplies two such errors.
    for each in (kernels, reference):
        check_quantised(each, codes, half, num_tokens, SWIGLU, num_tokens > 1, bound=0.08)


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
    for (slot, module), (a, b, *_) in weights.items():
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
