"""Quantised weights and KV in bfloat16 with graphs on, against transformers in float32."""

import json
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, LlamaConfig

from octavo.bench.shapes import STANDARD_CONFIG
from tests.support import parity
from tests.support.experts import make_routing_decisive
from tests.support.gpu import DEVICE, serve
from tests.support.quantized import write_fp8_blocks
from tests.support.serving import generate_all, random_prompts

pytestmark = pytest.mark.gpu

CONFIG = STANDARD_CONFIG | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 16000,
}
EXPERTS = {"model_type": "qwen3_moe", "architectures": None, "moe_intermediate_size": 768}
EXPERTS |= {"num_experts": 16, "num_experts_per_tok": 4}
# The matmul kernel depends on how many tokens a step has.
BATCHES = {"alone": [7], "batch": [5, 16, 17, 33], "wide": range(20, 60), "large": [2500, 600]}
FP8_MAX = 448


def exact_weight(mode, num_outputs, num_inputs):
    """Returns a matrix that the mode quantises without loss, so transformers can be the reference.

    Each row or group spans the whole range of codes, and its scale is a power of two.
    """
    if mode == "int4":
        codes = torch.randint(16, (num_outputs, num_inputs // 128, 128))
        codes[..., 0], codes[..., 1] = 0, 15
        values = (codes - torch.randint_like(codes[..., :1], 7, 9)) * 2.0**-8
    elif mode == "int8":
        codes = torch.randint(-127, 128, (num_outputs, 1, num_inputs))
        codes[..., 0] = 127
        values = codes * 2.0**-12
    else:
        codes = (100 * torch.randn(num_outputs, 1, num_inputs)).clamp(-FP8_MAX, FP8_MAX)
        codes[..., 0] = FP8_MAX
        values = codes.to(torch.float8_e4m3fn).float() * 2.0**-12
    return (values / torch.randint_like(values[..., :1], 1, 3)).flatten(1)


def rounded_to_fp8(x, group_size):
    groups = x.float().unflatten(-1, (-1, group_size))
    scales = groups.abs().amax(-1, keepdim=True) / FP8_MAX
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).to(x.dtype)


def projections(model):
    modules = model.model.layers.named_modules()
    return {name: module for name, module in modules if isinstance(module, torch.nn.Linear)}


def round_activations_and_kv(model):
    """Makes transformers round each token's inputs, and each head's keys and values, to FP8."""
    for name, module in projections(model).items():
        module.register_forward_pre_hook(lambda it, args: rounded_to_fp8(args[0], it.in_features))
        if name.endswith(("k_proj", "v_proj")):
            module.register_forward_hook(lambda _, __, y: rounded_to_fp8(y, model.config.head_dim))


def run_batches(folder, capfd, name, **settings):
    settings |= {"kv_blocks": 1024, "max_batch_size": 64, "adapters": False}
    vocab_size, cases = json.loads((folder / "config.json").read_text())["vocab_size"], []
    with serve(folder, capfd, **settings) as address:
        for seed, (case, lengths) in enumerate(BATCHES.items()):
            prompts = random_prompts(lengths, vocab_size, seed)
            completions = generate_all(address, prompts, **parity.OPTIONS)
            cases.append((f"{name} {case}", prompts[:6], completions[:6]))
    return cases


@pytest.mark.parametrize(
    "mode", ["int8", *(pytest.param(it, marks=pytest.mark.gpu_check) for it in ("int4", "fp8"))]
)
def test_the_error_is_within_twice_transformers_with_the_same_rounding(tmp_path, capfd, mode):
    if mode == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    torch.manual_seed(0)
    with torch.device(DEVICE), torch.no_grad():
        model = AutoModelForCausalLM.from_config(LlamaConfig(**CONFIG), dtype=torch.bfloat16)
        for module in projections(model).values():
            module.weight.copy_(exact_weight(mode, *module.weight.shape))
    model.save_pretrained(tmp_path)
    settings = {"quantization": mode, "kv_dtype": "fp8" if mode == "fp8" else "auto"}
    cases = run_batches(tmp_path, capfd, mode, **settings)
    exact = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32").to(DEVICE)
    models = parity.with_bfloat16_copy(exact)
    if mode == "fp8":
        round_activations_and_kv(models[1])
    for case in cases:
        parity.assert_within_bound(models, *case)


class RoundsGroups(TorchFunctionMode):
    """Makes transformers' linear layers round each 128 inputs of a token to FP8."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            args = (rounded_to_fp8(args[0], 128), *args[1:])
        return function(*args, **kwargs or {})

    def wrap(self, module):
        module.forward = partial(self._run, module.forward)

    def _run(self, forward, *args, **kwargs):
        with self:
            return forward(*args, **kwargs)


@pytest.mark.gpu_check
def test_experts_in_fp8_blocks_are_within_twice_transformers_error(tmp_path, capfd):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = AutoConfig.for_model(**CONFIG | EXPERTS)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    make_routing_decisive(model)
    model.save_pretrained(tmp_path)
    write_fp8_blocks(tmp_path, 128)
    cases = run_batches(tmp_path, capfd, "FP8 blocks")
    exact = AutoModelForCausalLM.from_pretrained(
        tmp_path,
        quantization_config=FineGrainedFP8Config(dequantize=True),
        dtype="float32",
        experts_implementation="eager",
    )
    # transformers 5.23 leaves the unquantised tensors in bfloat16.
    models = parity.with_bfloat16_copy(exact.to(DEVICE, torch.float32))
    for layer in models[1].model.layers:
        RoundsGroups().wrap(layer.self_attn)
        RoundsGroups().wrap(layer.mlp.experts)
    for case in cases:
        parity.assert_within_bound(models, *case)
