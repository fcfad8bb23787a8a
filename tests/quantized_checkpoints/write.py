"""Writes the checkpoints beside this file, each with the library whose format it has.

    python -m tests.quantized_checkpoints.write LIBRARY

The libraries do not install together, so each run takes one, and none is a test dependency.
A folder's expected.safetensors names the library's version, and holds what that library makes of
the checkpoint: the logits of PROMPT, and each module's dequantised weight times `probe`.
"""

import copy
import json
import sys
import tempfile
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import tiny_model
from tests.support.quantized import FOLDER, PROMPT, SIZES, probe

CALIBRATION = torch.randint(32, (16, 32), generator=torch.Generator().manual_seed(0))


def base():
    """Qwen2 has modules with a bias and without."""
    return tiny_model("qwen2", **SIZES)


def linears(model):
    return {name: it for name, it in model.named_modules() if name.endswith("_proj")}


def keep(name, library, config, tensors, reference):
    """`reference` is a model with the dequantised weights, and the library's input rounding."""
    folder = FOLDER / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1, sort_keys=True) + "\n")
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    expected = {"logits": reference(torch.tensor([PROMPT])).logits[0].float()}
    for module, layer in linears(reference).items():
        expected[module] = layer.weight.float() @ probe(layer.weight.shape[1])
    written_by = {"library": f"{library} {version(library)}"}
    save_file(expected, folder / "expected.safetensors", written_by)


def keep_modules(name, library, settings, convert):
    """`convert` takes a module's name and layer. It gives its tensors and its weight, or None."""
    model = base()
    tensors = {k: v.clone() for k, v in model.state_dict().items() if k != "lm_head.weight"}
    for module, layer in linears(model).items():
        if converted := convert(module, copy.deepcopy(layer)):
            own, weight = converted
            del tensors[f"{module}.weight"]
            tensors |= {f"{module}.{leaf}": it for leaf, it in own.items() if leaf != "bias"}
            layer.weight.copy_(weight)
    config = json.loads(model.config.to_json_string()) | {"quantization_config": settings}
    keep(name, library, config, tensors, model)


def saved(folder):
    config = json.loads((Path(folder) / "config.json").read_text())
    return config, load_file(Path(folder) / "model.safetensors")


def llmcompressor():
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
    from transformers import AutoTokenizer

    def group(target, inputs=None, **weights):
        return {"targets": [target], "weights": weights, "input_activations": inputs}

    def rounding(*groups, ignore=(), **rest):
        numbered = {f"group_{index}": it for index, it in enumerate(groups)}
        return QuantizationModifier(config_groups=numbered, ignore=["lm_head", *ignore], **rest)

    fp8, usual = {"type": "float"}, {"targets": "Linear", "ignore": ["lm_head"]}
    by_group = fp8 | {"strategy": "group", "group_size": 32, "dynamic": True}
    recipes = {
        "ct-smoothquant": [SmoothQuantModifier(), GPTQModifier(scheme="W8A8", **usual)],
        "ct-int8-static": rounding(group("Linear", {"strategy": "tensor"}, strategy="channel")),
        "ct-fp8-static": QuantizationModifier(scheme="FP8", kv_cache_scheme=fp8, **usual),
        "ct-fp8-dynamic": QuantizationModifier(scheme="FP8_DYNAMIC", **usual),
        "ct-fp8-block": rounding(
            group("Linear", by_group, strategy="block", block_structure=[64, 32], **fp8)
        ),
        "ct-int4-zeros": rounding(group("Linear", num_bits=4, group_size=16, symmetric=False)),
        "ct-mixed": rounding(
            group("Linear", num_bits=4, group_size=32),
            group("re:.*(q|gate)_proj", strategy="channel", symmetric=False),
            group("re:.*down_proj", group_size=32),
            group("model.layers.0.mlp.gate_proj", strategy="channel", **fp8),
            group("re:.*o_proj", num_bits=4, strategy="tensor", symmetric=False),
            ignore=["re:.*v_proj"],
        ),
    }
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in CALIBRATION]
    # Only to pad, which nothing needs.
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, recipe in recipes.items():
        with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as folder:
            base().save_pretrained(plain)
            model = AutoModelForCausalLM.from_pretrained(plain)
            oneshot(model=model, recipe=recipe, dataset=DataLoader(rows), processor=tokenizer)
            model.save_pretrained(folder, save_compressed=True)
            # Saving packed the model, and it unpacks itself when it runs.
            for module, layer in model.named_modules():
                # Octavo rounds neither the KV cache nor groups of inputs for a checkpoint.
                if module.endswith("self_attn") or name == "ct-fp8-block":
                    layer.quantization_enabled = False
            keep(name, "llmcompressor", *saved(folder), model)


def compressed_tensors():
    """Needs a version such as 0.12, which still has groups in activation order."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = QuantizationArgs(num_bits=4, group_size=16, actorder="group")
    settings = QuantizationConfig(
        config_groups={"group_0": {"targets": ["Linear"], "weights": weights}},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    packer = PackedQuantizationCompressor()

    def convert(module, layer):
        # Each module has an order of its own, even where they share an input.
        order = torch.randperm(layer.in_features)
        groups = layer.weight[:, order].unflatten(1, (-1, 16))
        scale, zeros = calculate_qparams(groups.amin(2), groups.amax(2), weights)
        g_idx = (order.argsort() // 16).int()
        own = packer.compress_weight(layer.weight, scale, weights, zeros, g_idx)
        own |= {"weight_scale": scale, "weight_g_idx": g_idx}
        return own, packer.decompress_weight(own, weights)

    keep_modules("ct-act-order", "compressed-tensors", settings.model_dump(mode="json"), convert)


def compressed_fp4():
    """Needs a recent compressed-tensors, such as 0.21."""
    from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
    from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def write(preset, packer):
        scheme = preset_name_to_scheme(preset, ["Linear"])
        settings = QuantizationConfig(
            config_groups={"group_0": scheme},
            format=f"{preset.lower()}-pack-quantized",
            quantization_status="compressed",
            ignore=["lm_head"],
        )

        def convert(module, layer):
            own, extra = {"weight": layer.weight}, {}
            if preset == "NVFP4":
                extra = {"global_scale": generate_gparam(*layer.weight.aminmax())}
                own |= {"weight_global_scale": extra["global_scale"]}
                own |= {"input_global_scale": torch.tensor([300.0])}
            ends = layer.weight.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
            own["weight_scale"], _ = calculate_qparams(*ends, scheme.weights, **extra)
            own = packer.compress(own, scheme)
            # The library would round the dequantised weight to bfloat16.
            with patch.dict(
                sys.modules[NVFP4PackedCompressor.__module__].__dict__,
                unpack_fp4_from_uint8=partial(unpack_fp4_from_uint8, dtype=torch.float32),
            ):
                return own, packer.decompress(own, scheme)["weight"]

        name = f"ct-{preset.lower()}"
        keep_modules(name, "compressed-tensors", settings.model_dump(mode="json"), convert)

    write("NVFP4", NVFP4PackedCompressor)
    write("MXFP4", MXFP4PackedCompressor)


def transformers():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    def write(name, **options):
        settings = FineGrainedFP8Config(**options)
        quantizer = SimpleNamespace(quantization_config=settings)

        def convert(module, layer):
            own = Fp8Quantize(quantizer).convert({"x.weight": layer.weight})
            own = {key.removeprefix("x."): tensor for key, tensor in own.items()}
            weight = Fp8Dequantize(quantizer).convert(own, model=layer, full_layer_name="weight")
            return None if module.endswith("k_proj") else (own, weight["weight"])

        keep_modules(name, "transformers", json.loads(settings.to_json_string(False)), convert)

    write("fp8-block", weight_block_size=(32, 16), modules_to_not_convert=["k_proj"])


def modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = base()
    model.config.architectures = ["Qwen2ForCausalLM"]
    mtq.quantize(model, mtq.FP8_DEFAULT_CFG, lambda it: it(CALIBRATION))
    reference = copy.deepcopy(model)
    for layer in linears(reference).values():
        layer.weight.copy_(layer.weight_quantizer(layer.weight))
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, export_dir=folder)
        keep("modelopt-fp8", "nvidia-modelopt", *saved(folder), reference)
        beside = "hf_quant_config.json"
        (FOLDER / "modelopt-fp8" / beside).write_text((Path(folder) / beside).read_text())


def modelopt_fp4():
    """Its simulation of FP4 needs a GPU, so its tensor classes dequantise what it exports."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    def dequantize(tensors, name, prefix, is_transposed=False):
        values, scales = tensors[name], tensors[f"{prefix}weight_scale"]
        if values.dtype == torch.float8_e4m3fn:
            return values.float() * scales
        if is_transposed:
            values, scales = values.mT.contiguous(), scales.mT.contiguous()
        shape = torch.Size((*values.shape[:-1], 2 * values.shape[-1]))
        options = {"scale": scales, "block_sizes": {-1: shape[-1] // scales.shape[-1]}}
        if scales.dtype == torch.uint8:
            return MXFP4QTensor(shape, torch.float32, values).dequantize(**options)
        options["double_scale"] = tensors[f"{prefix}weight_scale_2"]
        weight = NVFP4QTensor(shape, torch.float32, values).dequantize(**options)
        return weight.mT if is_transposed else weight

    def write(name, model, settings):
        model.config.architectures = [type(model).__name__]
        mtq.quantize(model, settings, lambda it: it(CALIBRATION))
        with tempfile.TemporaryDirectory() as folder:
            export_hf_checkpoint(model, export_dir=folder)
            config, tensors = saved(folder)
            beside = (Path(folder) / "hf_quant_config.json").read_text()
        plain = {key: it for key, it in tensors.items() if "_scale" not in key}
        for key in plain:
            if f"{key}_scale" in tensors:
                plain[key] = dequantize(tensors, key, key.removesuffix("weight"))
            elif f"{key}_weight_scale" in tensors:
                plain[key] = dequantize(tensors, key, f"{key}_", is_transposed=True)
        with tempfile.TemporaryDirectory() as folder:
            unquantized = {key: it for key, it in config.items() if key != "quantization_config"}
            (Path(folder) / "config.json").write_text(json.dumps(unquantized))
            save_file({k: v.contiguous() for k, v in plain.items()}, f"{folder}/model.safetensors")
            reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        keep(name, "nvidia-modelopt", config, tensors, reference)
        (FOLDER / name / "hf_quant_config.json").write_text(beside)

    def only(**by_pattern):
        """Returns settings that quantise the weights of the matching modules alone."""
        rules = [{"quantizer_name": "*", "enable": False}]
        for pattern, settings in by_pattern.items():
            rules.append({"quantizer_name": f"*{pattern}*weight_quantizer*", "cfg": settings})
        return {"quant_cfg": rules, "algorithm": "max"}

    nvfp4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
    mxfp4 = {"num_bits": (2, 1), "block_sizes": {-1: 32, "type": "dynamic", "scale_bits": (8, 0)}}
    experts = SIZES | {"num_local_experts": 3, "num_experts_per_tok": 2}
    untied = tiny_model("qwen2", **SIZES | {"tie_word_embeddings": False})
    write("modelopt-nvfp4", base(), mtq.NVFP4_DEFAULT_CFG)
    write("modelopt-mixed", untied, only(self_attn=mxfp4, mlp=nvfp4, lm_head=nvfp4))
    qwen = tiny_model("qwen3_moe", **experts, moe_intermediate_size=48)
    write("modelopt-nvfp4-experts", qwen, only(experts=nvfp4))
    write("modelopt-nvfp4-stacked", tiny_model("gpt_oss", **experts), only(experts=nvfp4))


def autoawq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    settings = AwqConfig(q_group_size=16, modules_to_not_convert=["up_proj"])
    quantizer = SimpleNamespace(group_size=16, zero_point=True, w_bit=4)

    def convert(module, layer):
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, layer.weight)
        layer.weight.copy_(rounded)
        it = WQLinear_GEMM.from_linear(layer, 4, 16, scales=scales.T, zeros=zeros.T)
        weight = dequantize_gemm(it.qweight, it.qzeros, it.scales.float(), 4, 16).T
        return None if module.endswith("up_proj") else (it.state_dict(), weight)

    keep_modules("awq", "autoawq", settings.to_transformers_dict(), convert)


def auto_gptq():
    # Its model classes need an old transformers. Its quantiser and its layers do not.
    sys.modules["auto_gptq"] = module_from_spec(find_spec("auto_gptq"))
    quantizer_type = import_module("auto_gptq.quantization.gptq").GPTQ
    layer_type = import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear
    ordered_type = import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def write(name, bits, group_size, sym, desc_act):
        def convert(module, layer):
            quantizer = quantizer_type(layer)
            quantizer.quantizer.configure(bits, perchannel=True, sym=sym)
            # Modules that share an input get the same samples, and so the same order.
            torch.manual_seed(layer.in_features)
            quantizer.add_batch(torch.randn(256, layer.in_features), torch.empty(0))
            with patch("torch.cuda.synchronize"):
                found = quantizer.fasterquant(group_size=group_size, actorder=desc_act)
            sizes = (layer.in_features, layer.out_features)
            it = (ordered_type if desc_act else layer_type)(bits, group_size, *sizes, False)
            layer.bias = None
            it.pack(layer, *found)
            return it.state_dict(), it(torch.eye(layer.in_features)).T

        settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
        keep_modules(name, "auto-gptq", settings | {"quant_method": "gptq"}, convert)

    # 64 leaves the 96 inputs of down_proj a short last group.
    write("gptq-act-order", 4, 64, sym=True, desc_act=True)
    write("gptq-8-bit", 8, -1, sym=False, desc_act=False)


def gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import GPTQConfig
    from gptqmodel.quantization.quantizer import Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def write(name, **options):
        settings = GPTQConfig(bits=4, group_size=16, sym=False, offload_to_disk=False, **options)

        def convert(module, layer):
            if settings.dynamic_get(module) is False:
                return None
            bits = settings.dynamic_get(module, "bits", 4)
            size = settings.dynamic_get(module, "group_size", 16)
            # With no negative weight, a group's zero is 0, which the first format cannot hold.
            layer.weight[::5, :size].abs_()
            quantizer = Quantizer(GPTQConfig(bits=bits, sym=False, offload_to_disk=False))
            quantizer.configure(perchannel=True)
            groups = layer.weight.view(-1, size)
            quantizer.find_params(groups, weight=True)
            groups.copy_(quantizer.quantize(groups))
            found = (it.view(layer.out_features, -1) for it in (quantizer.scale, quantizer.zero))
            it = TorchLinear(bits, size, False, False, layer.in_features, layer.out_features)
            layer.bias = None
            it.pack_original(layer, *found, torch.arange(layer.in_features).int() // size)
            own = {leaf: getattr(it, leaf) for leaf in ("qweight", "qzeros", "scales", "g_idx")}
            it.scales = it.scales.float()
            weight = it.dequantize_weight().T
            if settings.format == "gptq":
                convert_gptq_v2_to_v1_format_module(it, settings)
            return own, weight

        keep_modules(name, "gptqmodel", json.loads(json.dumps(settings.to_dict())), convert)

    write("gptq-zeros", format="gptq")
    rules = {"-:.*k_proj": {}, "+:.*(up|down)_proj": {"bits": 8, "group_size": 32}}
    write("gptq-v2-dynamic", format="gptq_v2", dynamic=rules)


if __name__ == "__main__":
    writers = (
        llmcompressor,
        compressed_tensors,
        compressed_fp4,
        transformers,
        modelopt,
        modelopt_fp4,
    )
    by_name = {it.__name__: it for it in (*writers, autoawq, auto_gptq, gptqmodel)}
    with torch.no_grad():
        by_name[sys.argv[1]]()
