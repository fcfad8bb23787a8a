from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.matrices import make_matrix
from octavo_api.runtime.process import StartupError
from octavo_kernels.elementwise.activation_kinds import GEGLU, SWIGLU
from octavo_kernels.elementwise.reference.activation import activate
from octavo_kernels.gemm.quantized_weight import MAX_W4A16_TOKENS
from octavo_kernels.gemm.reference.quantize_tokens import quantize_token_groups, quantize_tokens
from octavo_kernels.runtime import hardware
from octavo_kernels.runtime.hardware import MATVEC_TOKEN_COUNTS

EIGHT_BITS = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
# kind, inputs, inputs in a group, has zeros
WEIGHT_ONLY = [
    ("int4", 256, 128, False),
    ("int4", 576, 64, True),
    ("int4", 96, 32, True),
    ("int4", 80, 80, False),
    ("int4", 48, 16, True),
    ("int8", 200, 200, False),
    ("int8", 192, 64, True),
    ("fp8", 80, 80, False),
    ("fp8", 256, 128, False),
    ("mxfp4", 352, 32, False),
    ("nvfp4", 208, 16, False),
]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture
def half(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float16


def random_codes(device, kind, outputs, inputs, group=None, has_zeros=False, **options):
    if kind.endswith("4"):
        values = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device=device)
    else:
        values = torch.randn(outputs, inputs, device=device) * 50
        values = values.clamp(-128, 127).to(EIGHT_BITS[kind])
    scales = torch.rand(outputs, inputs // (group or inputs), device=device) + 0.5
    scales /= inputs**0.5 * (5 if kind == "int4" else 50)
    if kind == "mxfp4":
        scales = (torch.randint_like(scales, 6) - 9).exp2()
    if kind == "nvfp4":
        # These are all of FP8's numbers that are not negative, and 0 is among them.
        scales = torch.randint_like(scales, 127).byte().view(torch.float8_e4m3fn).float()
        options["global_scales"] = (torch.rand(outputs, device=device) + 0.5) * 2e-4
    zeros = torch.randint_like(scales, 16) if has_zeros else None
    return Codes(kind, values, scales, zeros, **options)


def random_blocks(device, outputs, inputs):
    codes = random_codes(device, "fp8", outputs, inputs, 128, quantizes_inputs=True)
    return replace(codes, scales=codes.scales[torch.arange(outputs) // 128])


def exact_weight(codes):
    """float32 [outputs, inputs], in the inputs' own order."""
    values = codes.values.float()
    if codes.kind.endswith("fp4"):
        values = E2M1.to(values)[values.long()]
    groups = values.unflatten(1, (codes.scales.shape[1], -1))
    zeros = 8.0 * (codes.kind == "int4") if codes.zeros is None else codes.zeros[:, :, None]
    weight = ((groups - zeros) * codes.scales[:, :, None]).flatten(1)
    if codes.global_scales is not None:
        weight *= codes.global_scales[:, None]
    if codes.input_order is None:
        return weight
    return torch.empty_like(weight).index_copy_(1, codes.input_order, weight)


def exact_matmul(codes, x, bias):
    # The kernels leave a lone 16-bit token unrounded before an FP8 weight.
    if codes.quantizes_inputs and (len(x), x.itemsize, codes.kind) != (1, 2, "fp8"):
        groups = x.reshape(len(x) * codes.scales.shape[1], -1)
        rounded, scales = quantize_tokens(groups, codes.values.dtype, codes.input_scale)
        x = (rounded.float() * scales).view(x.shape)
    return x.double() @ exact_weight(codes).double().T + (0 if bias is None else bias.double())


def assert_near(actual, expected, codes):
    """Each token is within one rounding of its type: scale, weight and result take half each."""
    limit = max(torch.finfo(actual.dtype).eps, 1e-5)
    if actual.is_cuda and codes.kind == "fp8" and codes.quantizes_inputs:
        limit = torch.finfo(torch.bfloat16).eps  # the FP8 units drop low bits as they add
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert (errors <= limit).all(), errors.max()


def assert_same_codes(tokens, expected):
    codes, scales = expected
    assert torch.equal(tokens.codes[: len(tokens)].float(), codes[: len(tokens)].float())
    assert torch.equal(tokens.scales, scales)


def check_matmul(codes, dtype, tokens, has_bias=True):
    matrix = make_matrix(codes, dtype)
    x = torch.randn(tokens, matrix.num_inputs, dtype=dtype, device=codes.values.device)
    bias = torch.randn(matrix.num_outputs).to(x) if has_bias else None
    buffer = x.new_full((tokens + 1, matrix.num_outputs), torch.nan)
    y = matrix.matmul(x, bias, buffer[:tokens])
    assert y.data_ptr() == buffer.data_ptr() and buffer[tokens].isnan().all()
    assert_near(y, exact_matmul(codes, x, bias), codes)


@pytest.mark.parametrize(("kind", "inputs", "group", "has_zeros"), WEIGHT_ONLY)
@pytest.mark.parametrize("tokens", [1, 5])
def test_weight_only_matmuls(device, half, tokens, kind, inputs, group, has_zeros):
    check_matmul(random_codes(device, kind, 20, inputs, group, has_zeros), half, tokens)


@pytest.mark.parametrize(("kind", "inputs", "group", "has_zeros"), WEIGHT_ONLY)
def test_matmuls_in_float32(device, kind, inputs, group, has_zeros):
    check_matmul(random_codes(device, kind, 37, inputs, group, has_zeros), torch.float32, 3)


@pytest.mark.parametrize(
    ("kind", "inputs", "group", "activation"),
    [("int4", 352, 32, SWIGLU), ("int4", 200, 200, GEGLU), ("nvfp4", 208, 16, SWIGLU)],
)
@pytest.mark.parametrize("tokens", [5, pytest.param(600, marks=pytest.mark.gpu)])
def test_gated_matmuls_of_four_bit_weights(device, half, tokens, kind, inputs, group, activation):
    """On Hopper the activation is fused, and no side here is a multiple of a tile's."""
    codes = random_codes(device, kind, 208, inputs, group, has_zeros=kind == "int4")
    x, bias = torch.randn(tokens, inputs).to(device, half), torch.randn(208).to(device, half)
    y = make_matrix(codes, half).gated_matmul(x, bias, activation, None)
    expected = activate(exact_matmul(codes, x, bias), activation)
    # The result is a product of two sums, so it has the errors of both.
    assert ((y - expected).norm(dim=1) <= 2 * torch.finfo(half).eps * expected.norm(dim=1)).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "group"), [("int4", 128), ("int4", 32), ("mxfp4", 32), ("nvfp4", 16)]
)
@pytest.mark.parametrize("tokens", [3, 33, 700])
def test_four_bit_matmuls_with_ragged_tiles_and_splits(device, half, tokens, kind, group):
    check_matmul(random_codes(device, kind, 2896, 2944, group, kind == "int4"), half, tokens)


def test_w4a8_multiplies_large_steps_in_fp8(device, reference, half):
    codes = random_codes(device, "int4", 48, 160, 32, has_zeros=True)
    matrix = replace(make_matrix(codes, half), is_w4a8=True)
    x = torch.randn(MAX_W4A16_TOKENS + 1, 160, device=device, dtype=half)
    assert_near(matrix.matmul(x[:5], None, None), exact_matmul(codes, x[:5], None), codes)
    # These are the same roundings, made by PyTorch's own conversions.
    scales = matrix.scales[:, None]
    values = (make_matrix(codes, half).dense() / scales).to(half).to(torch.float8_e4m3fn)
    rounded = Codes("fp8", values, scales, quantizes_inputs=True)
    by_reference = reference.quantized_linear(x, matrix.weight, None, None)
    for y in (matrix.matmul(x, None, None), by_reference):
        assert_near(y, exact_matmul(rounded, x, None), rounded)


@pytest.mark.parametrize("tokens", [17, 65, 130, 257])
def test_each_class_of_token_counts(device, half, tokens):
    check_matmul(random_codes(device, "int4", 70, 192, 64, True), half, tokens, has_bias=False)


@pytest.mark.parametrize(
    ("kind", "group"), [("int4", 128), ("int8", None), ("fp8", None), ("mxfp4", 32), ("nvfp4", 16)]
)
@pytest.mark.parametrize("tokens", [1, 3])
def test_long_rows(device, half, tokens, kind, group):
    """One token takes them in several turns, and more cut them among programs."""
    check_matmul(random_codes(device, kind, 16, 4224, group), half, tokens)


@pytest.mark.parametrize("kind", EIGHT_BITS)
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "input_scale"),
    [(1, 576, 24, None), (7, 200, 70, None), (66, 48, 16, 0.005)],
)
def test_matmuls_of_rounded_tokens(device, dtype, kind, tokens, inputs, outputs, input_scale):
    scale = input_scale and torch.tensor([input_scale], device=device)
    codes = random_codes(device, kind, outputs, inputs, quantizes_inputs=True, input_scale=scale)
    check_matmul(codes, dtype, tokens)


@pytest.mark.parametrize("kind", EIGHT_BITS)
@pytest.mark.parametrize("input_scale", [None, 0.004])
def test_tokens_are_rounded_as_on_the_cpu(device, dtype, kind, input_scale):
    from octavo_kernels.gemm import quantize_tokens as kernel

    scale = input_scale and torch.tensor([input_scale], device=device)
    codes = random_codes(device, kind, 1, 960, quantizes_inputs=True, input_scale=scale)
    x = (torch.randn(4, 960) ** 3).to(device, dtype)
    x[1] = 0
    actual = kernel.quantize_inputs(x, make_matrix(codes, dtype).weight)
    assert_same_codes(actual, quantize_tokens(x, EIGHT_BITS[kind], scale))


@pytest.mark.parametrize("form", ["fp8", "int8", "blocks"])
def test_norms_and_activations_round_as_a_separate_kernel_would(kernels, device, half, form):
    from octavo_kernels.gemm import quantize_tokens as kernel

    if form == "blocks":
        codes = random_blocks(device, 1, 384)
    else:
        codes = random_codes(device, form, 1, 200, quantizes_inputs=True)
    weight = make_matrix(codes, half).weight
    x, residual = torch.randn(2, 5, weight.num_inputs, device=device, dtype=half)
    gate_up, gains = torch.cat((x, residual), 1), torch.randn_like(x[0])
    normed, total = kernels.add_rms_norm(x, residual.clone(), gains, 0.1)
    fused, same = kernels.quantize_norm(x, residual, gains, 0.1, weight)
    assert same is residual and torch.equal(residual, total)
    activated = kernel.quantize_activation(gate_up, SWIGLU, weight)
    for ours, plain in ((fused, normed), (activated, kernels.activate(gate_up, SWIGLU))):
        theirs = kernel.quantize_inputs(plain, weight)
        assert_same_codes(ours, (theirs.codes, theirs.scales))


@pytest.mark.parametrize(
    ("tokens", "inputs"), [(1, 2176), (5, 1152), (18, 384), (66, 384), (514, 256)]
)
def test_fp8_in_blocks(device, half, tokens, inputs):
    check_matmul(random_blocks(device, 200, inputs), half, tokens)


def test_the_pytorch_path_with_fp8_in_blocks(device, reference):
    codes = random_blocks(device, 2200, 384)
    matrix, x = make_matrix(codes, torch.float32), torch.randn(3, 384, device=device)
    y = reference.quantized_linear(x, matrix.weight, None, None)
    assert_near(y, exact_matmul(codes, x, None), codes)
    part = matrix.select(range(100, 400)).select(range(20, 200))
    assert torch.equal(part.dense(), exact_weight(codes)[120:300])


def test_groups_of_a_token_are_rounded_as_on_the_cpu(device, dtype):
    from octavo_kernels.gemm import quantize_tokens as kernel

    x = (torch.randn(35, 384) ** 3).to(device, dtype)
    x[1, :128] = 0
    for ours, theirs in zip(kernel.quantize_token_groups(x), quantize_token_groups(x), strict=True):
        assert torch.equal(ours.float(), theirs.float())


@pytest.mark.parametrize("has_tma", [False, True], ids=["pointers", "descriptors"])
def test_tiles_are_the_same_through_pointers_and_descriptors(device, half, monkeypatch, has_tma):
    """No side of these matrices is a multiple of a tile's."""
    if has_tma and device.type == "cuda" and not hardware.has_tma(device):
        pytest.skip("this card has no TMA")
    monkeypatch.setattr("octavo_kernels.gemm.tiles.has_tma", lambda device: has_tma)
    for codes in (
        random_codes(device, "int4", 70, 160, 32, True),
        random_codes(device, "int8", 70, 200),
        random_codes(device, "int8", 70, 200, quantizes_inputs=True),
    ):
        check_matmul(codes, half, 5)


def test_a_large_step_is_taken_in_bands(device, half):
    from octavo_kernels.gemm.scaled_matmul import scaled_matmul
    from octavo_kernels.gemm.tiles import Tile

    codes = random_codes(device, "int8", 70, 48, quantizes_inputs=True)
    x = torch.randn(2100, 48, device=device, dtype=half)
    out = x.new_full((len(x), 70), torch.nan)
    weight, tile = make_matrix(codes, half).weight, Tile(256, 64, 64, 4, 2)
    scaled_matmul(*quantize_tokens(x, torch.int8, None), weight, None, out, tile)
    assert_near(out, exact_matmul(codes, x, None), codes)


@pytest.mark.parametrize(("kind", "inputs", "group", "has_zeros"), WEIGHT_ONLY)
def test_the_pytorch_path(device, reference, kind, inputs, group, has_zeros):
    codes = random_codes(device, kind, 7000, inputs, group, has_zeros)
    matrix = make_matrix(codes, torch.float32)
    x, bias = torch.randn(3, inputs, device=device), torch.randn(7000, device=device)
    assert torch.equal(matrix.dense(), exact_weight(codes))
    y = reference.quantized_linear(x, matrix.weight, bias, None)
    assert_near(y, exact_matmul(codes, x, bias), codes)
    # Streaming moves each as plain bytes.
    assert all(tensor.is_contiguous() for tensor in matrix.tensors().values())


@pytest.mark.parametrize("kind", EIGHT_BITS)
def test_the_pytorch_path_rounds_tokens(device, reference, kind):
    codes = random_codes(device, kind, 24, 80, quantizes_inputs=True)
    x = torch.randn(3, 80, device=device)
    y = reference.quantized_linear(x, make_matrix(codes, x.dtype).weight, None, None)
    assert_near(y, exact_matmul(codes, x, None), codes)


def test_inputs_in_another_order(device, half):
    order = torch.randperm(256, device=device)
    codes = random_codes(device, "int4", 20, 256, 128, input_order=order)
    check_matmul(codes, half, 5)
    assert torch.equal(make_matrix(codes, torch.float32).dense(), exact_weight(codes))


@pytest.mark.parametrize("tokens", [1, 5])
def test_scales_below_the_range_of_float16(device, tokens):
    codes = random_codes(device, "int4", 20, 256, 128)
    codes = replace(codes, scales=codes.scales * 1e-5)
    x = (torch.randn(tokens, 256, device=device) * 1e4).half()
    y = make_matrix(codes, x.dtype).matmul(x, None, None)
    assert_near(y, exact_matmul(codes, x, None), codes)


def test_a_lone_token_with_outliers_zeros_or_a_nan(device, half):
    codes = random_codes(device, "int4", 20, 256, 128)
    matrix = make_matrix(codes, half)
    x = torch.randn(1, 256, device=device, dtype=half)
    x[0, 3], x[0, 200], x[0, 64:128] = 3000, -3000, 0
    assert_near(matrix.matmul(x, None, None), exact_matmul(codes, x, None), codes)
    x[0, 9] = torch.nan
    assert matrix.matmul(x, None, None).isnan().all()


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_tokens_are_kept_apart(device, half, kind):
    codes = random_codes(device, kind, 20, 80, quantizes_inputs=kind == "int8")
    matrix, x = make_matrix(codes, half), torch.randn(5, 80, device=device, dtype=half)
    first = matrix.matmul(x, None, None)
    # A graph's padding may hold anything.
    x[-1] = torch.nan
    assert torch.equal(matrix.matmul(x, None, None)[:-1], first[:-1])
    assert matrix.matmul(x[:0], None, None).shape == (0, 20)


def test_quantised_inputs_with_zero_points_are_refused(device, half):
    with pytest.raises(StartupError, match="zero points"):
        make_matrix(random_codes(device, "int8", 4, 32, 32, True, quantizes_inputs=True), half)


@pytest.mark.parametrize(
    ("capability", "kind", "quantizes_inputs", "refusal"),
    [
        (75, "int8", True, r"W8A8 \(--quantization w8a8.* 8\.0 or more.*int8 or int4"),
        (75, "fp8", True, r"FP8 weights .* 8\.9 or more.*--quantization int8 or int4"),
        (86, "fp8", False, r"FP8 weights .* 8\.9 or more"),
        (75, "int8", False, None),
        (80, "int8", True, None),
        (89, "fp8", True, None),
    ],
)
def test_what_a_card_cannot_multiply_is_refused_by_name(
    monkeypatch, capability, kind, quantizes_inputs, refusal
):
    monkeypatch.setattr(hardware, "card_of", lambda device: hardware.Card(capability, 1))
    codes = random_codes("cpu", kind, 4, 32, quantizes_inputs=quantizes_inputs)
    codes = replace(codes, values=codes.values.to("meta"))
    with pytest.raises(StartupError, match=refusal) if refusal else nullcontext():
        make_matrix(codes, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("outputs", [4096, 14336])
@pytest.mark.parametrize(
    ("kind", "group", "quantizes_inputs"),
    [
        ("int4", 128, False),
        ("int8", None, False),
        ("int8", None, True),
        ("fp8", None, True),
        ("fp8", 128, True),
        ("mxfp4", 32, False),
        ("nvfp4", 16, False),
    ],
)
def test_large_matmuls_replay_and_compile_nothing_late(
    device, half, monkeypatch, outputs, kind, group, quantizes_inputs
):
    import triton

    from octavo_kernels.runtime.precompile import precompile

    codes = random_codes(device, kind, outputs, 4096, group, quantizes_inputs=quantizes_inputs)
    if group and quantizes_inputs:
        codes = random_blocks(device, outputs, 4096)
    matrix, x = make_matrix(codes, half), torch.randn(2500, 4096, device=device, dtype=half)
    # cuBLAS multiplies by FP8 blocks only if there is no bias.
    bias = None if group and quantizes_inputs else torch.randn(outputs).to(x)

    def warm_up():
        for tokens in (len(x), *MATVEC_TOKEN_COUNTS):
            matrix.matmul(x[:tokens], bias, None)

    precompile(warm_up, device)
    warm_up()
    compiles = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **it: compiles.append(it))
    for tokens in (1, 2, 15, 17, 48, 65, 128, 129, 256, 257, 1001, 2049):
        first = matrix.matmul(x[:tokens], bias, None)
        assert_near(first, exact_matmul(codes, x[:tokens], bias), codes)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            repeats = [matrix.matmul(x[:tokens], bias, None) for _ in range(10)]
        graph.replay()
        assert all(torch.equal(repeat, first) for repeat in repeats)
    assert not compiles
