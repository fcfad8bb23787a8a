"""`--quantization`, and adapters on top of quantised weights."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from gpu_worker.loading.weights import MatrixPart, MatrixSource
from gpu_worker.lora import packing
from gpu_worker.quantization import matrices
from gpu_worker.quantization.rotation import RotatedMatrix, rotate
from octavo_api.adapter_format import read_modules
from octavo_api.adapter_pages import lay_out
from octavo_api.runtime.process import StartupError
from octavo_kernels.gemm.reference.quantize_tokens import quantize_tokens
from scheduler_service.engine import core
from tests.support import parity
from tests.support.checkpoints import save_tiny
from tests.support.in_process import Engine
from tests.support.quantized import FOLDER, MODES, PROMPT, load_modules, open_model
from tests.support.served_adapters import make_sample

SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1}
DOWN = "model.layers.0.mlp.down_proj"
NAMES = ("FP8_ROWWISE", "FP8", "W8A16", "W4A16", "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN")
# Of a matrix of normal values: the root-mean-square error, over the values'.
ERRORS = {"fp8": 0.03, "fp8-per-tensor": 0.03, "int8": 0.008, "int4": 0.11, "w8a8": 0.008}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), "qwen2", **SIZES)


def round_inputs(stored, layer, arguments):
    rotated = isinstance(stored, RotatedMatrix)
    mix = partial(rotate, rotation=stored.rotation) if rotated else lambda x: x
    codes, scales = quantize_tokens(mix(arguments[0][0]), stored.values.dtype, stored.input_scale)
    return mix(codes.float() * scales)[None]


@torch.no_grad()
def dequantized(folder, **settings):
    """transformers' model with our rounded weights, which rounds its inputs where we do."""
    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    model = AutoModelForCausalLM.from_config(config).eval()
    tensors, modules = load_file(folder / "model.safetensors"), load_modules(folder, **settings)
    for name, target in modules.items():
        weight, stored = target.matrix(), target.layer.stored
        tensors[f"{name}.weight"] = weight.T if config.model_type == "gpt2" else weight
        if getattr(stored, "quantizes_inputs", False):
            model.get_submodule(name).register_forward_pre_hook(partial(round_inputs, stored))
    model.load_state_dict(tensors, strict=False)
    return model


def errors(engine, model):
    """Returns the largest error among each position's log-probabilities."""
    logits = engine.generate(PROMPT, max_tokens=1, context_logits=True).context_logits
    expected = parity.teacher_forced(model, PROMPT[:1], [*PROMPT[1:], 0])
    return (torch.tensor(logits).log_softmax(1) - expected).abs().amax(1).numpy()


def assert_computes_as(engine, model):
    # On another CPU an input may round the other way, which moves its position.
    assert np.median(errors(engine, model)) < 1e-3


@pytest.mark.parametrize(("mode", "name"), list(zip(MODES, NAMES, strict=True)))
def test_weights_are_rounded_and_small(folder, mode, name):
    assert open_model(folder, quantization=mode)[1].quantization == name
    plain, rounded = load_modules(folder), load_modules(folder, quantization=mode)
    for module, target in plain.items():
        error = (rounded[module].matrix() - target.matrix()).norm() / target.matrix().norm()
        assert ERRORS[mode] / 2 < error < ERRORS[mode], module
    assert rounded[DOWN].layer.stored.values.nbytes == 64 * 256 // (2 if mode == "int4" else 1)


@pytest.mark.parametrize("mode", MODES)
def test_gpt2_whose_weights_are_transposed(tmp_path, mode):
    save_tiny(tmp_path, "gpt2", n_layer=1)
    assert_computes_as(
        Engine(tmp_path, quantization=mode), dequantized(tmp_path, quantization=mode)
    )


@pytest.mark.parametrize("mode", MODES)
def test_streamed_and_random_weights(folder, mode):
    engines = (
        Engine(folder, quantization=mode, random_weights=True, dtype="bfloat16", **own)
        for own in ({}, {"gpu_weights_percent": 0.0})
    )
    resident, streamed = (engine.generate(PROMPT, max_tokens=2) for engine in engines)
    assert np.isfinite(resident.logprobs).all() and resident.logprobs == streamed.logprobs


@pytest.mark.parametrize(("mode", "is_tied"), [("fp8", True), ("int8", False)])
def test_the_head_alone_is_rounded_and_the_embedding_is_not(tmp_path, mode, is_tied):
    save_tiny(tmp_path, "qwen2", **SIZES, tie_word_embeddings=is_tied)
    spec, _, weights = open_model(tmp_path, head_quantization=mode)
    head, model = spec.load(weights).head, AutoModelForCausalLM.from_pretrained(tmp_path)
    error = (head.matrix() - model.lm_head.weight).norm() / model.lm_head.weight.norm()
    assert ERRORS[mode] / 2 < error < ERRORS[mode]
    model.lm_head.weight = torch.nn.Parameter(head.matrix())
    if mode == "fp8":
        model.lm_head.register_forward_pre_hook(partial(round_inputs, head.stored))
    assert_computes_as(Engine(tmp_path, head_quantization=mode), model)


@pytest.mark.parametrize("checkpoint", [None, "gptq-act-order"])
def test_w4a8_changes_the_answers_of_large_steps_alone(folder, checkpoint, monkeypatch):
    folder, int4 = (FOLDER / checkpoint, None) if checkpoint else (folder, "int4")
    engine = Engine(folder, quantization="w4a8")
    assert engine._replica.info.model_config.quantization == "W4A8_AWQ"
    model = dequantized(folder, quantization=int4)
    assert_computes_as(engine, model)
    monkeypatch.setattr("octavo_kernels.gemm.reference.quantized.MAX_W4A16_TOKENS", len(PROMPT) - 1)
    assert np.median(errors(engine, model)) > 1e-3


def test_w4a8_is_refused_where_it_cannot_run(folder, monkeypatch):
    with pytest.raises(StartupError, match=r"w4a8 is for unquantised and INT4 models.*NVFP4"):
        open_model(FOLDER / "modelopt-nvfp4-experts", quantization="w4a8")
    with pytest.raises(
        StartupError, match=r"w4a8 needs INT4 groups that are a multiple of 32.*_proj"
    ):
        load_modules(FOLDER / "awq", quantization="w4a8")
    monkeypatch.setattr("gpu_worker.quantization.fp8_inputs.has_fp8", lambda device: False)
    plan = open_model(folder, quantization="w4a8")[1]
    with pytest.raises(StartupError, match="w4a8 needs a GPU of compute capability 8"):
        plan.open(None, torch.device("meta"), torch.bfloat16)


def test_each_mode_has_a_digest_of_its_own(folder):
    """Both kinds of quantised cache have blocks of one size, so only this keeps them apart."""
    modes = [{"quantization": it} for it in (None, *MODES, "w4a8")]
    modes += [{"kv_dtype": it} for it in ("fp8", "int8")]
    infos = [Engine(folder, **it)._replica.info for it in modes]
    assert len({info.model_digest for info in infos}) == len(modes)
    # The adapter store knows a folder's model by this digest, so it must not change.
    assert infos[0].weights_digest and len({info.weights_digest for info in infos}) == 1


def test_w8a8_bears_a_few_large_inputs(folder):
    layer = load_modules(folder, quantization="w8a8")[DOWN].layer
    x = torch.randn(8, 256, generator=torch.Generator().manual_seed(0))
    x[:, 7] = 100
    codes, scales = quantize_tokens(x, torch.int8, None)
    unmixed_error = ((codes * scales - x) @ layer.matrix().T).norm()
    assert (layer(x, None) - x @ layer.matrix().T).norm() < unmixed_error / 4


def read(folder, mode, rows=slice(None), columns=slice(None), module=DOWN, shape=(64, 256)):
    source = MatrixSource((MatrixPart(module, shape[0], rows),), shape[1], columns)
    return open_model(folder, quantization=mode)[2].read_matrix(source).dense()


@pytest.mark.parametrize("mode", MODES)
def test_a_shard_is_a_part_of_the_whole(folder, mode):
    rows, columns, whole = slice(16, 48), slice(128, 256), read(folder, mode)
    torch.testing.assert_close(read(folder, mode, rows), whole[rows])
    torch.testing.assert_close(read(folder, mode, columns=columns), whole[:, columns])


def test_int4_groups(folder, tmp_path):
    with pytest.raises(StartupError, match=r"inputs 64 to 128 of .*down_proj.* groups of 128"):
        read(folder, "int4", columns=slice(64, 128))
    lone = partial(read, folder, "int4", module="model.layers.0.mlp.up_proj", shape=(256, 64))
    assert torch.equal(lone(columns=slice(32, 64)), lone()[:, 32:])
    with pytest.raises(StartupError, match=r"multiple of 16 inputs, and .*down_proj has 72"):
        load_modules(save_tiny(tmp_path, intermediate_size=72), quantization="int4")


@pytest.mark.parametrize("mode", MODES)
def test_weights_of_zero_stay_zero(tmp_path, mode):
    save_tiny(tmp_path, "qwen2", **SIZES)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {f"{DOWN}.weight": torch.zeros(64, 256)}, tmp_path / "model.safetensors")
    assert not read(tmp_path, mode).any()


@pytest.mark.parametrize("name", ["w8a8", "int4", "ct-mixed", "ct-act-order"])
def test_doras_norms_dequantise_only_a_chunk_at_a_time(folder, monkeypatch, name):
    base, settings = (folder, {"quantization": name}) if name in MODES else (FOLDER / name, {})
    modules = load_modules(base, **settings).values()
    expected, heights = [it.matrix() for it in modules], []

    def dequantize(weight, dtype, real=matrices.dequantize):
        heights.append(len(weight.values))
        return real(weight, dtype)

    monkeypatch.setattr(matrices, "dequantize", dequantize)
    monkeypatch.setattr(packing, "_chunk_rows", lambda _: 7)
    for target, whole in zip(modules, expected, strict=True):
        a, b = torch.ones(1, target.num_inputs), torch.randn(target.num_outputs, 1)
        torch.testing.assert_close(packing._norms(target, a, b), (whole + b @ a).norm(dim=1))
    assert max(heights) == 7


CHECKPOINTS = ("awq", "gptq-act-order", "fp8-block", "ct-fp8-static", "ct-smoothquant", "ct-mixed")


@pytest.mark.parametrize("name", [*MODES, *CHECKPOINTS])
def test_adapters_match_peft_on_the_dequantised_model(folder, tmp_path, monkeypatch, name):
    base, settings = (folder, {"quantization": name}) if name in MODES else (FOLDER / name, {})
    engine = Engine(base, adapters=True, gpu_weights_percent=0.5, **settings)
    model, adapters = dequantized(base, **settings), engine._replica.adapters
    assert_computes_as(engine, model)

    def with_adapter(*arguments, encode=core.encode_step):
        step = encode(*arguments)
        for sequence in step.new_sequences:
            sequence.adapter_slot = 0
        return step

    monkeypatch.setattr(core, "encode_step", with_adapter)
    for kind in ("lora", "dora"):
        sample = make_sample(tmp_path / kind, model, use_dora=kind == "dora")
        data = memoryview(bytearray(sample.stored(adapters.capacity)))
        pages = list(range(lay_out(read_modules(data), adapters.capacity).num_pages))
        adapters.put(pages, data).result()
        adapters.ensure(pages, pages, 0).result()
        assert_computes_as(engine, sample.model)
        assert errors(engine, model).min() > 0.05
