"""A quantised checkpoint means to us what it means to its own library, or is refused by name."""

import json
from itertools import groupby

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_worker.loading.weights import MatrixPart, MatrixSource
from gpu_worker.quantization.fusing import StackedMatrix
from octavo.executor.quant_mode import QuantMode
from octavo_api.runtime.process import StartupError
from tests.support.checkpoints import save_tiny
from tests.support.in_process import Engine
from tests.support.quantized import FOLDER, PROMPT, edited, load_modules, open_model, probe

NAMES = {
    "awq": "W4A16_AWQ",
    "gptq-act-order": "W4A16_GPTQ",
    "gptq-8-bit": "W8A16",
    "gptq-zeros": "W4A16_GPTQ",
    "gptq-v2-dynamic": "W4A16_GPTQ",
    "fp8-block": "W8A16",
    "modelopt-fp8": "FP8",
    "ct-fp8-static": "FP8",
    "ct-fp8-dynamic": "FP8_ROWWISE",
    "ct-fp8-block": "W8A16",
    "ct-smoothquant": "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",
    "ct-int8-static": "W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN",
    "ct-int4-zeros": "W4A16",
    "ct-act-order": "W4A16",
    "ct-mixed": "W4A16",
    "ct-nvfp4": "NVFP4",
    "ct-mxfp4": "MXFP4",
    "modelopt-nvfp4": "NVFP4",
    "modelopt-mixed": "MIXED_PRECISION",
}
ROUNDING_INPUTS = [name for name, it in NAMES.items() if it.startswith(("FP8", "W8A8"))]
ATTENTION, MLP = "model.layers.0.self_attn.", "model.layers.0.mlp."
DOWN = f"{MLP}down_proj"
GROUP = "config_groups.group_0."


def logit_errors(folder, name, **settings):
    """The largest of each position."""
    completion = Engine(folder, **settings).generate(PROMPT, max_tokens=1, context_logits=True)
    expected = load_file(FOLDER / name / "expected.safetensors")["logits"].numpy()
    return np.abs(completion.context_logits - expected).max(axis=1)


def assert_same_weights(folder, name):
    expected, modules = load_file(FOLDER / name / "expected.safetensors"), load_modules(folder)
    assert modules.keys() == expected.keys() - {"logits"}
    for module, target in modules.items():
        product = target.matrix() @ probe(target.num_inputs)
        torch.testing.assert_close(product, expected[module], atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_weights_and_logits_are_the_librarys(name):
    assert open_model(FOLDER / name)[1].quantization == NAMES[name]
    QuantMode.from_quant_algo(NAMES[name])  # The executor's client raises on an unknown name.
    assert_same_weights(FOLDER / name, name)
    errors = logit_errors(FOLDER / name, name)
    if name == "ct-smoothquant":
        # The library spreads a token's range over 127.5 steps, and the kernels over 127.
        assert errors.max() < 0.15
    else:
        # On another CPU an input may round the other way.
        assert (np.median(errors) if name in ROUNDING_INPUTS else errors.max()) < 1e-3


@pytest.mark.parametrize("name", ["modelopt-nvfp4-experts", "modelopt-nvfp4-stacked"])
@pytest.mark.parametrize("resident", [1.0, 0.0], ids=["resident", "streamed"])
def test_nvfp4_experts_give_the_librarys_logits(name, resident):
    assert logit_errors(FOLDER / name, name, gpu_weights_percent=resident).max() < 1e-3
    assert load_modules(FOLDER / name)[f"{MLP}experts.down_proj"].layer.stored.weight.is_fp4


def test_a_quantised_head_stays_packed():
    spec, _, weights = open_model(FOLDER / "modelopt-mixed")
    assert spec.load(weights).head.stored.weight.is_fp4


def test_a_mixed_model_may_list_its_layers_only_in_model_optimizers_own_file(tmp_path):
    assert_same_weights(
        edited("modelopt-mixed", tmp_path, {"quantized_layers": None}), "modelopt-mixed"
    )


def test_modules_are_fused_where_one_matmul_can_serve_them():
    for name, is_stacked in (("gptq-act-order", False), ("ct-act-order", True), ("ct-mixed", True)):
        stored = load_modules(FOLDER / name)[f"{ATTENTION}q_proj"].layer.stored
        assert isinstance(stored, StackedMatrix) == is_stacked


def test_fused_modules_keep_their_own_input_scales(tmp_path):
    def change(tensors):
        tensors[f"{MLP}up_proj.input_scale"] /= 16

    x = torch.randn(3, 32)
    before, after = (
        load_modules(folder)[f"{MLP}up_proj"].layer(x, None).split(96, dim=1)
        for folder in (FOLDER / "ct-int8-static", edited("ct-int8-static", tmp_path, {}, change))
    )
    torch.testing.assert_close(before[0], after[0])
    assert (before[1] - after[1]).abs().max() > 0.5


@pytest.mark.parametrize("name", ["ct-mixed", "ct-act-order"])
def test_stacked_matrices_can_be_streamed(name):
    assert logit_errors(FOLDER / name, name, gpu_weights_percent=0.0).max() < 1e-3


def rename(old, new):
    def change(tensors):
        for key in [key for key in tensors if key.endswith(old)]:
            tensors[key.removesuffix(old) + new] = tensors.pop(key)

    return change


def put(name, value):
    return lambda tensors: tensors.update({name: torch.as_tensor(value)})


def drop(name):
    return lambda tensors: tensors.pop(name)


def as_transformers_static(tensors):
    rename("weight_scale", "weight_scale_inv")(tensors)
    rename("input_scale", "activation_scale")(tensors)


STATIC = {"quant_method": "fp8", "activation_scheme": "static"}


@pytest.mark.parametrize(
    ("name", "settings", "tensors"),
    [
        ("modelopt-fp8", STATIC, put(f"{ATTENTION}kv_scale", 0.1)),
        ("modelopt-fp8", STATIC, as_transformers_static),
        ("ct-fp8-dynamic", {"quant_method": "fbgemm_fp8"}, put(f"{DOWN}.input_scale_ub", [1200.0])),
        (
            "ct-fp8-dynamic",
            {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
            None,
        ),
        ("gptq-8-bit", {}, put(f"{DOWN}.bias", [0.0] * 32)),
        ("gptq-zeros", {}, drop(f"{DOWN}.g_idx")),
        ("ct-mixed", {"ignore": []}, None),
        ("ct-int8-static", {"quantization_status": "frozen"}, put(f"{DOWN}.input_zero_point", [0])),
    ],
)
def test_other_spellings(tmp_path, name, settings, tensors):
    """No library wrote these: they are relabelled as their formats describe."""
    folder = edited(name, tmp_path, settings, tensors)
    assert_same_weights(folder, name)
    assert np.median(logit_errors(folder, name)) < 1e-3


def test_fp8_with_a_scale_for_each_tensor_and_dynamic_inputs(tmp_path):
    def change(tensors):
        for key in [key for key in tensors if key.endswith("input_scale")]:
            del tensors[key]

    folder = edited("modelopt-fp8", tmp_path, {"quant_method": "fp8"}, change)
    assert_same_weights(folder, "modelopt-fp8")


@pytest.mark.parametrize(
    ("in_config", "has_own_file"),
    [("nothing", True), ("no method", True), ("no method", False), ("its own file", False)],
)
def test_model_optimizers_settings_need_no_quant_method(tmp_path, in_config, has_own_file):
    path, own_file = edited("modelopt-fp8", tmp_path) / "config.json", "hf_quant_config.json"
    config = json.loads(path.read_text())
    del config["quantization_config"]["quant_method"]
    if in_config == "nothing":
        del config["quantization_config"]
    elif in_config == "its own file":
        config["quantization_config"] = json.loads((tmp_path / own_file).read_text())
    path.write_text(json.dumps(config))
    if not has_own_file:
        (tmp_path / own_file).unlink()
    assert open_model(tmp_path)[1].quantization == "FP8"
    assert_same_weights(tmp_path, "modelopt-fp8")


def test_model_optimizer_may_have_calibrated_only_the_kv_cache(tmp_path):
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (save_tiny(tmp_path) / "hf_quant_config.json").write_text(json.dumps(settings))
    assert open_model(tmp_path)[1].quantization == ""
    assert load_modules(tmp_path)


def test_settings_that_name_no_method_are_refused(tmp_path):
    with pytest.raises(StartupError, match=r"has no quantization_config\.quant_method"):
        open_model(edited("awq", tmp_path, {"quant_method": None}))


def read(name, module, shape, rows=slice(None), columns=slice(None)):
    source = MatrixSource((MatrixPart(module, shape[0], rows),), shape[1], columns)
    return open_model(FOLDER / name)[2].read_matrix(source).dense()


@pytest.mark.parametrize("name", NAMES)
def test_a_shard_is_a_part_of_the_whole(name):
    whole = read(name, DOWN, (32, 96))
    for rows in (slice(16, 32), slice(5, 11)):
        assert torch.equal(read(name, DOWN, (32, 96), rows), whole[rows])
    for columns in (slice(0, 32), slice(32, 96)):
        if "act-order" in name:
            with pytest.raises(StartupError, match=r"down_proj.*activation order"):
                read(name, DOWN, (32, 96), columns=columns)
        else:
            assert torch.equal(read(name, DOWN, (32, 96), columns=columns), whole[:, columns])


@pytest.mark.parametrize("name", ["ct-fp8-block", "ct-mixed"])
def test_a_shard_may_cut_a_group_into_smaller_ones(name):
    part = read(name, DOWN, (32, 96), columns=slice(48, 96))
    assert torch.equal(part, read(name, DOWN, (32, 96))[:, 48:])


@pytest.mark.parametrize("name", ["awq", "gptq-zeros", "fp8-block", "ct-int4-zeros", "ct-nvfp4"])
def test_a_shard_may_not_cut_one_of_the_smallest_groups(name):
    with pytest.raises(StartupError, match=r"inputs 24 to 48 of .*down_proj.* groups of 16"):
        read(name, DOWN, (32, 96), columns=slice(24, 48))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("awq", "quant_method", "bitsandbytes"),
        ("awq", "version", "gemv"),
        ("awq", "backend", "llm-awq"),
        ("awq", "bits", 8),
        ("awq", "zero_point", False),
        ("awq", "group_size", 8),
        ("awq", "group_size", 2**64),
        ("gptq-8-bit", "bits", 3),
        ("gptq-8-bit", "checkpoint_format", "marlin"),
        ("gptq-8-bit", "is_marlin_format", True),
        ("gptq-8-bit", "lm_head", True),
        ("gptq-zeros", "format", "gptq_v2"),
        ("gptq-zeros", "pack_dtype", "int16"),
        ("gptq-zeros", "rotation", "hadamard"),
        ("gptq-zeros", "dynamic", {"+:(": {}}),
        ("gptq-zeros", "dynamic", {"+:.*": {"bits": 2}}),
        ("fp8-block", "fmt", "e5m2"),
        ("fp8-block", "activation_scheme", "static"),
        ("fp8-block", "weight_block_size", [128]),
        ("fp8-block", "weight_block_size", [16, 2**64]),
        ("fp8-block", "weight_scale_semantics", "inverse"),
        ("modelopt-fp8", "quant_algo", "NVFP4_AWQ"),
        ("modelopt-nvfp4", "group_size", 32),
        ("modelopt-mixed", "quantized_layers", {"lm_head": {"quant_algo": "W4A8_AWQ"}}),
        ("ct-nvfp4", f"{GROUP}weights.symmetric", False),
        ("ct-int4-zeros", "quantization_status", "calibration"),
        ("ct-int4-zeros", "transform_config", {"config_groups": {"u": {}}}),
        ("ct-int4-zeros", "sparsity_config", {"format": "sparse-24-bitmask"}),
        ("ct-int4-zeros", "ignore", ["re:("]),
        ("ct-int4-zeros", "ignore", ["re:a{99999999999}"]),
        ("ct-int4-zeros", "config_groups", {"W4A16": ["Linear"]}),
        ("ct-int4-zeros", f"{GROUP}format", "nvfp4-pack-quantized"),
        ("ct-int4-zeros", f"{GROUP}weights", None),
        ("ct-int4-zeros", f"{GROUP}weights.num_bits", 3),
        ("ct-int4-zeros", f"{GROUP}weights.strategy", "tensor_group"),
        ("ct-int4-zeros", f"{GROUP}weights.sub_block_structure", [1, 16]),
        ("ct-int4-zeros", f"{GROUP}input_activations", {"num_bits": 8}),
        ("ct-smoothquant", f"{GROUP}output_activations", {"num_bits": 8}),
        ("ct-smoothquant", f"{GROUP}weights.symmetric", False),
        ("ct-smoothquant", f"{GROUP}input_activations.symmetric", False),
        ("ct-smoothquant", f"{GROUP}input_activations.strategy", "group"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(StartupError, match=rf"quantization_config\.{key}.* is not supported"):
        open_model(edited(name, tmp_path, {key: value}))


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("awq", {"group_size": 32}, None, "qzeros has shape"),
        ("awq", {"quant_method": "gptq"}, None, "qweight has shape"),
        ("awq", {}, put("lm_head.qweight", [0]), "lm_head.qweight has the unsupported type"),
        ("gptq-8-bit", {"bits": 4}, None, "qweight has shape"),
        ("gptq-act-order", {}, drop(f"{DOWN}.g_idx"), "no tensor .*g_idx"),
        ("gptq-act-order", {}, put(f"{DOWN}.g_idx", [2] * 96), "g_idx names a group beyond"),
        ("gptq-act-order", {}, put(f"{DOWN}.g_idx", [0] * 95 + [1]), r"groups of \[1, 95\]"),
        ("modelopt-fp8", {}, put(f"{DOWN}.pre_quant_scale", 2.0), "pre_quant_scale is not supp"),
        ("modelopt-fp8", {}, put(f"{DOWN}.input_scale", 0.0), "input_scale is not positive"),
        ("modelopt-fp8", {}, put(f"{DOWN}.weight_scale", torch.nan), "weight_scale is not finite"),
        ("modelopt-fp8", {}, put(f"{DOWN}.weight", torch.ones(32, 96)), "input_scale is not supp"),
        ("ct-smoothquant", {"ignore": [DOWN]}, None, "unsupported type I8"),
        ("ct-mixed", {}, drop(f"{DOWN}.weight_shape"), "no tensor .*down_proj.weight_shape"),
        ("ct-nvfp4", {}, put(f"{DOWN}.weight_global_scale", 0.0), "global_scale is not positive"),
        ("ct-mxfp4", {}, lambda it: it[f"{DOWN}.weight_scale"].fill_(255), "scale is not finite"),
        ("modelopt-nvfp4", {}, put(f"{DOWN}.pre_quant_scale", 2.0), "pre_quant_scale is not supp"),
        ("ct-act-order", {f"{GROUP}weights.actorder": None}, None, "weight_g_idx is not supp"),
        ("ct-int4-zeros", {f"{GROUP}weights.symmetric": True}, None, "weight_zero_point is not 0"),
    ],
)
def test_tensors_that_disagree_with_the_config_are_refused(
    tmp_path, name, settings, tensors, message
):
    with pytest.raises(StartupError, match=message):
        load_modules(edited(name, tmp_path, settings, tensors))


def test_a_quantised_model_cannot_be_rounded_again():
    with pytest.raises(StartupError, match="--quantization int4"):
        Engine(FOLDER / "awq", quantization="int4")
    with pytest.raises(StartupError, match="--quantization fp8"):
        Engine(FOLDER / "awq", quantization="fp8")
    # vLLM's launch lines name the format that a checkpoint already has.
    Engine(FOLDER / "fp8-block", quantization="fp8")


@pytest.mark.parametrize("name", [*NAMES, "modelopt-nvfp4-experts", "modelopt-nvfp4-stacked"])
def test_random_weights_have_the_checkpoints_form_and_the_usual_spread(name):
    def forms(folder, **settings):
        spec, _, weights = open_model(folder, **settings)
        model = spec.load(weights)
        matrices = [it.stored for it in (*model.linears(), model.head)]
        parts = [part for it in matrices for part in getattr(it, "parts", [it])]
        values = [getattr(it, "values", None) for it in parts]
        kinds = [
            (None if own is None else own.dtype, getattr(it, "quantizes_inputs", False))
            for it, own in zip(parts, values, strict=True)
        ]
        # A checkpoint's modules may also be apart because their orders or input scales differ.
        return [kind for kind, _ in groupby(kinds)], matrices

    kinds, matrices = forms(FOLDER / name, random_weights=True)
    assert kinds == forms(FOLDER / name)[0]
    weights = torch.cat([it.dense().flatten() for it in matrices])
    assert weights.std() == pytest.approx(0.02, rel=0.05)
    assert abs(weights.mean()) < 0.001


@pytest.mark.parametrize("prefix", ["model.language_model.", "model.", "language_model.model."])
@pytest.mark.parametrize(
    ("name", "key", "entry"),
    [
        ("ct-nvfp4", "ignore", "{}layers.1.mlp.up_proj"),
        ("ct-nvfp4", "ignore", r"re:{}layers\.1\."),
        ("modelopt-nvfp4", "ignore", "{}layers.1.mlp*"),
        ("fp8-block", "modules_to_not_convert", "{}layers.1.mlp"),
    ],
)
def test_exceptions_may_have_any_of_a_language_models_names(tmp_path, name, key, entry, prefix):
    form = open_model(edited(name, tmp_path, {key: [entry.format(prefix)]}))[1].stored
    assert not form.scheme_of("model.language_model.layers.1.mlp.up_proj")
    assert form.scheme_of("model.language_model.layers.11.mlp.up_proj")


def test_fp8_in_blocks_has_the_digest_that_kv_block_stores_know(tmp_path):
    config = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 128)
    config |= {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    norms = ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm")
    tensors = {f"model.{name}.weight": torch.ones(128) for name in norms}
    tensors |= {f"{name}.weight": torch.eye(128) for name in ("model.embed_tokens", "lm_head")}
    for name in [f"self_attn.{it}" for it in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj.weight"] = torch.eye(128).to(torch.float8_e4m3fn)
        tensors[f"model.layers.0.{name}_proj.weight_scale_inv"] = torch.ones(1, 1)
    save_file(tensors, tmp_path / "model.safetensors")
    # The release that wrote version 1.1 of the store gives this digest for the same files.
    assert Engine(tmp_path)._replica.info.model_digest.hex().startswith("2c13818c759f0289")
