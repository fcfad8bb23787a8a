"""Experts are quantised and streamed like any other matrix."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from gpu_worker.distributed.shard import WHOLE
from gpu_worker.layers.experts import Experts, ExpertSizes
from gpu_worker.layers.mlp import GatedMlp
from gpu_worker.loading.config import Config
from gpu_worker.quantization.matrices import QuantizedMatrix
from gpu_worker.quantization.open_weights import WeightPlan
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from tests.support import parity
from tests.support.checkpoints import TINY, tiny_model
from tests.support.deepseek import tiny_deepseek
from tests.support.experts import TINY_MIXTRAL, TINY_QWEN3_MOE, dequantized
from tests.support.in_process import Engine
from tests.support.quantized import (
    FOLDER,
    MODES,
    edited,
    load_modules,
    open_model,
    probe,
    write_fp8_blocks,
)
from tests.support.serving import random_prompts

QWEN = TINY_QWEN3_MOE | {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "mlp_only_layers": [],
    "moe_intermediate_size": 32,
}
PROMPTS = random_prompts([19, 5, 40], TINY["vocab_size"])
OPTIONS = parity.OPTIONS | {"max_tokens": 4}
MLP = "model.layers.0.mlp"


def assert_gives_the_tokens_of(model, folder, prompts=PROMPTS, **settings):
    completions = Engine(folder, dtype="float32", **settings).generate_all(
        [(prompt, OPTIONS) for prompt in prompts]
    )
    for prompt, completion in zip(prompts, completions, strict=True):
        parity.assert_greedy_match(model, prompt, completion)
    return completions


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """The model, a folder that has its experts apart, and one that has them stacked."""
    model, root = tiny_model("qwen3_moe", **QWEN), tmp_path_factory.mktemp("qwen")
    model.save_pretrained(root / "apart")
    model.save_pretrained(root / "stacked", save_original_format=False)
    return model, root / "apart", root / "stacked"


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_qwen3_moe_gives_the_tokens_of_its_dequantised_weights(qwen, mode):
    model, apart, stacked = qwen
    rounded = dequantized(model, apart, quantization=mode)
    completion, *_ = assert_gives_the_tokens_of(rounded, apart, quantization=mode)
    assert_gives_the_tokens_of(rounded, stacked, quantization=mode, gpu_weights_percent=0.3)
    plain = Engine(apart, dtype="float32").generate(PROMPTS[0], **OPTIONS)
    assert completion.logprobs != pytest.approx(plain.logprobs, abs=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_keeps_the_experts_quantised_and_the_router_exact(qwen, mode):
    model, folder, _ = qwen
    modules, own = load_modules(folder, quantization=mode), model.model.layers[1].mlp
    assert torch.equal(modules["model.layers.1.mlp.gate"].matrix(), own.gate.weight)
    for name, weight in (("up", own.experts.gate_up_proj), ("down", own.experts.down_proj)):
        stored = modules[f"model.layers.1.mlp.experts.{name}_proj"].layer.stored
        assert type(stored) is QuantizedMatrix and not stored.quantizes_inputs
        assert stored.values.nbytes == weight.numel() // (2 if mode == "int4" else 1)
        error = (stored.dense() - weight.flatten(0, 1)).norm() / weight.norm()
        assert 0 < error < (0.11 if mode == "int4" else 0.03)


def test_the_triton_kernels_compute_on_quantised_experts(tmp_path, monkeypatch):
    if not torch.cuda.is_available():
        pytest.importorskip("triton", minversion="3.9")  # older interpreters fail on new NumPy
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    model = tiny_model("mixtral", num_hidden_layers=1, **TINY_MIXTRAL)
    model.save_pretrained(tmp_path)
    rounded = dequantized(model, tmp_path, quantization="int8")
    monkeypatch.delattr(QuantizedMatrix, "dense")
    assert_gives_the_tokens_of(rounded, tmp_path, PROMPTS[1:2], quantization="int8")


@pytest.mark.parametrize(
    "settings", [{"quantization": "int8"}, {"gpu_weights_percent": 0.0}], ids=str
)
def test_deepseek_can_be_quantised_or_streamed(tmp_path, settings):
    model = tiny_deepseek("v3.2")
    model.save_pretrained(tmp_path)
    expected = dequantized(model, tmp_path, **settings)
    assert_gives_the_tokens_of(expected, tmp_path, PROMPTS[:1], **settings)


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek"])
def test_fp8_blocks_give_the_tokens_that_transformers_dequantises_them_to(qwen, tmp_path, kind):
    sizes = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "head_dim": 16, "v_head_dim": 16}
    sizes |= {
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "intermediate_size": 64,
        "moe_intermediate_size": 32,
    }
    model = copy.deepcopy(qwen[0]) if kind == "qwen3_moe" else tiny_deepseek("v3", **sizes)
    model.save_pretrained(tmp_path)
    write_fp8_blocks(tmp_path)
    settings = FineGrainedFP8Config(weight_block_size=(16, 16), dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=settings, dtype=torch.float32
    )
    assert_gives_the_tokens_of(theirs, tmp_path, PROMPTS[:1])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_fp8_blocks_that_transformers_wrote(qwen, tmp_path, is_transposed):
    model, _, stacked = qwen
    settings = FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer, rounded = SimpleNamespace(quantization_config=settings), copy.deepcopy(model)
    tensors = load_file(stacked / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors |= Fp8Quantize(quantizer).convert({name: tensors[name]})
        scales = tensors[f"{name}_scale_inv"].repeat_interleave(16, 1).repeat_interleave(32, 2)
        rounded.get_parameter(name).data = tensors[name].float() * scales
        for key in (name, f"{name}_scale_inv") if is_transposed else ():
            tensors[key] = tensors[key].mT.contiguous()
    save_file(tensors, tmp_path / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": settings.to_dict()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_gives_the_tokens_of(rounded, tmp_path, PROMPTS[:1])
    tensors["model.layers.1.mlp.experts.down_proj_pre_quant_scale"] = torch.ones(1)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"experts\.down_proj_pre_quant_scale is not supported"):
        load_modules(tmp_path)


@pytest.mark.parametrize(
    ("method", "width", "dtype", "is_in_blocks"),
    [
        ("fp8", 256, torch.bfloat16, True),
        ("fp8", 256, torch.float32, False),
        ("fp8", 192, torch.bfloat16, False),
        ("modelopt", 256, torch.bfloat16, True),
    ],
)
def test_hopper_keeps_fp8s_block_scales_where_they_line_up(
    tmp_path, monkeypatch, method, width, dtype, is_in_blocks
):
    monkeypatch.setattr("gpu_worker.quantization.fusing.is_hopper", lambda device: True)
    tensors, shapes = {}, {"gate": (width, 256), "up": (width, 256), "down": (256, width)}
    for module in ("mlp", "experts.0", "experts.1"):
        for name, shape in shapes.items():
            grid = [-(-side // 128) for side in shape]
            tensors[f"{module}.{name}_proj.weight"] = torch.randn(shape).to(torch.float8_e4m3fn)
            tensors[f"{module}.{name}_proj.weight_scale_inv"] = torch.randint(1, 9, grid).float()
    stored, settings = dict(tensors), {"quant_method": "fp8", "weight_block_size": [128, 128]}
    if method == "modelopt":
        settings = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}
        for key in [key for key in tensors if key.endswith("_inv")]:
            stored[key.removesuffix("_inv")] = stored.pop(key)[:, None, :, None]
    save_file(stored, tmp_path / "model.safetensors")
    plan = WeightPlan.of(Config({"quantization_config": settings}), WorkerSettings())
    assert plan.quantization == "FP8_BLOCK_SCALES"
    weights = plan.open([tmp_path / "model.safetensors"], torch.device("cpu"), dtype)
    experts = Experts.load(weights, "experts", ExpertSizes(2, 256, width), WHOLE)
    mlp = GatedMlp.load(weights, "mlp.", (256, width), WHOLE, has_bias=False)

    def dense(name):
        values, scales = tensors[f"{name}.weight"].float(), tensors[f"{name}.weight_scale_inv"]
        scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (values * scales[: len(values), : values.shape[1]]).to(dtype)

    for layer, modules in ((experts, ["experts.0", "experts.1"]), (mlp, ["mlp"])):
        for linear, names in zip(layer.linears(), (["gate", "up"], ["down"]), strict=True):
            assert (linear.stored.block_scales is not None) == is_in_blocks
            expected = torch.cat([dense(f"{it}.{name}_proj") for it in modules for name in names])
            assert torch.equal(linear.matrix(), expected)


def load_as_experts(name, folder):
    """Loads two experts that each have the MLP's tensors from a library's own checkpoint."""

    def change(tensors):
        for key in [key for key in tensors if key.startswith(MLP)]:
            for expert in range(2):
                tensors[key.replace(MLP, f"{MLP}.experts.{expert}")] = tensors[key].clone()

    weights = open_model(edited(name, folder, tensors=change))[2]
    return Experts.load(weights, f"{MLP}.experts", ExpertSizes(2, 32, 96), WHOLE)


@pytest.mark.parametrize(
    "name",
    [
        "gptq-zeros",
        "gptq-8-bit",
        "modelopt-fp8",
        "ct-fp8-block",
        "ct-smoothquant",
        "ct-int4-zeros",
        "ct-nvfp4",
        "ct-mxfp4",
    ],
)
def test_experts_load_in_each_librarys_format(tmp_path, name):
    experts, expected = (
        load_as_experts(name, tmp_path),
        load_file(FOLDER / name / "expected.safetensors"),
    )
    for layer, parts in ((experts.gate_up, ("gate", "up")), (experts.down, ("down",))):
        assert isinstance(layer.stored, QuantizedMatrix)
        wanted = torch.cat([expected[f"{MLP}.{part}_proj"] for part in parts * 2])
        torch.testing.assert_close(
            layer.matrix() @ probe(layer.num_inputs), wanted, atol=2e-5, rtol=0
        )


def test_experts_that_one_matmul_cannot_serve_are_refused_by_name(tmp_path):
    with pytest.raises(StartupError, match=r"experts\.0\.\w+ .*activation order"):
        load_as_experts("gptq-act-order", tmp_path)
    # This checkpoint leaves up_proj unquantised.
    with pytest.raises(StartupError, match=r"experts\.0\.up_proj is not quantised like"):
        load_as_experts("awq", tmp_path)
