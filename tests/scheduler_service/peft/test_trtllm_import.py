import numpy as np
import pytest
import torch
from grpc import StatusCode
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from tests.scheduler_service.peft.shelf import assert_same_logits, capacity_of, failure
from tests.support.adapters import save_peft, save_trtllm, trtllm_rows
from tests.support.checkpoints import tiny_model

CONFIG, WEIGHTS = "model.lora_config.npy", "model.lora_weights.npy"


@pytest.fixture(scope="module")
def rows(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    return trtllm_rows(save_peft(folder, models["llama"], target_modules=["q_proj", "up_proj"]))


@pytest.mark.parametrize("model", ["llama", "gpt2"])
@pytest.mark.parametrize("use_dora", [False, True])
def test_the_stored_file_gives_pefts_logits(model, use_dora, models, open_shelf, tmp_path):
    options = {"target_modules": "all-linear", "rank_pattern": {"v_proj|c_fc": 7}}
    adapted = save_peft(tmp_path, models[model], use_dora=use_dora, **options)
    folder = save_trtllm(tmp_path / "npy", trtllm_rows(adapted), leading_one=use_dora)
    assert_same_logits(models[model], open_shelf(model).add(folder), adapted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_passes_through(dtype, rows, shelf, tmp_path):
    stored = load_file(shelf.add(save_trtllm(tmp_path, rows, dtype)).path)
    _, _, a, b, _ = rows[-1]
    for part, expected in (("a", a), ("b", b)):
        found = stored[f"model.layers.1.mlp.up_proj.{part}"]
        torch.testing.assert_close(found, expected.to(dtype), atol=0, rtol=0)


def test_a_fused_row_is_split_over_q_k_and_v(models, shelf, tmp_path):
    options = {"target_modules": ["q_proj", "k_proj", "v_proj"], "layers_to_transform": 1}
    adapted = save_peft(tmp_path, models["llama"], use_dora=True, **options)
    attention = adapted.get_base_model().model.layers[1].self_attn
    attention.k_proj.lora_A = attention.v_proj.lora_A = attention.q_proj.lora_A
    _, _, a, b, gains = zip(*trtllm_rows(adapted), strict=True)
    folder = save_trtllm(tmp_path / "npy", [(0, 1, a[0], torch.cat(b), torch.cat(gains))])
    assert_same_logits(models["llama"], shelf.add(folder), adapted)


@pytest.mark.parametrize("use_dora", [False, True])
def test_separate_rows_are_fused_for_gpt2(use_dora, models, open_shelf, tmp_path):
    model, shelf = models["gpt2"], open_shelf("gpt2")
    adapted = save_peft(tmp_path, model, target_modules=["c_attn"], use_dora=use_dora)
    rows = []
    for _, layer, a, b, gain in trtllm_rows(adapted):
        for third in (2, 0, 1):
            # Each third gets an A of its own, and a B that makes up for it.
            outputs, factor = slice(48 * third, 48 * third + 48), third + 1
            own_gain = gain[outputs] if use_dora else None
            rows.append((third + 1, layer, a * factor, b[outputs] / factor, own_gain))
    folder = save_trtllm(tmp_path / "npy", rows)
    assert_same_logits(model, shelf.add(folder), adapted)
    shelf.capacity.max_rank = 11
    assert failure(shelf.add, folder).code == StatusCode.RESOURCE_EXHAUSTED


def setting(column, value):
    def edit(array):
        array[0, -1, column] = value
        return array

    return edit


@pytest.mark.parametrize(
    ("file", "edit", "naming"),
    [
        (CONFIG, setting(0, 13), "moe_h_to_4h"),
        (CONFIG, setting(0, 17), "mlp_router, id 17, layer 1): this module id is not supported"),
        (CONFIG, setting(0, 18), "mlp_gate_up"),
        (CONFIG, setting(0, 19), "module id 19"),
        (CONFIG, setting(0, -1), "module id -1"),
        (CONFIG, setting(0, 0), "same module"),
        (CONFIG, setting(1, 2), "layer 2"),
        (CONFIG, setting(2, 0), "rank 0"),
        (CONFIG, setting(2, 5), "needs 640"),
        (CONFIG, setting(2, 3), "values beyond"),
        (CONFIG, lambda array: np.insert(array, 3, 2, axis=2), "is_dora 2"),
        (CONFIG, lambda array: array[..., :2], "3 or 4 integers"),
        (CONFIG, lambda array: array.astype(float), "3 or 4 integers"),
        (CONFIG, lambda array: array.astype(object), "pickled"),
        (WEIGHTS, setting(0, np.nan), "NaN"),
        (WEIGHTS, lambda array: array[:, 1:], "3 rows"),
        (WEIGHTS, lambda array: array.ravel(), "has shape"),
        (WEIGHTS, lambda array: array.astype(">f4"), ">f4"),
        (WEIGHTS, np.asfortranarray, "Fortran"),
    ],
)
def test_refusals(file, edit, naming, rows, shelf, tmp_path):
    save_trtllm(tmp_path, rows)
    np.save(tmp_path / file, edit(np.load(tmp_path / file)))
    error = failure(shelf.add, tmp_path)
    assert error.code == StatusCode.INVALID_ARGUMENT
    assert naming in error.message


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS])
@pytest.mark.parametrize("length", [0, 7, 40, -1])
def test_truncated_files(file, length, rows, shelf, tmp_path):
    path = save_trtllm(tmp_path, rows) / file
    path.write_bytes(path.read_bytes()[:length])
    assert failure(shelf.add, tmp_path).message.startswith(file)


def test_a_fused_gate_and_up_has_its_halves_exchanged(shelf, tmp_path):
    model = tiny_model("glm", pad_token_id=0)
    shelf.capacity.CopyFrom(capacity_of(model))
    adapted = save_peft(tmp_path, model, target_modules=["layers.1.mlp.gate_up_proj"])
    layer = adapted.get_base_model().model.layers[1].mlp.gate_up_proj
    a, b = (it["default"].weight.detach() for it in (layer.lora_A, layer.lora_B))
    row = (5, 1, a, b.roll(len(b) // 2, 0) * layer.scaling["default"])
    assert_same_logits(model, shelf.add(save_trtllm(tmp_path / "npy", [(*row, None)])), adapted)
    dora = save_trtllm(tmp_path / "npy", [(*row, torch.ones(len(b)))])
    assert "is_dora" in failure(shelf.add, dora).message


_T5 = {"d_model": 8, "d_kv": 4, "num_heads": 2, "d_ff": 12, "num_layers": 1}
_T5_NAMES = [
    *(f"layer.0.SelfAttention.{name}" for name in "qkvo"),
    *(f"layer.1.EncDecAttention.{name}" for name in "qkvo"),
]
_BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
_BART_NAMES = [f"{a}_attn.{b}_proj" for a in ("self", "encoder") for b in ("q", "k", "v", "out")]


@pytest.mark.parametrize(
    ("model_type", "sizes", "layer", "names"),
    [
        ("t5", _T5, "decoder.block.0", [*_T5_NAMES, "wi", "wo"]),
        (
            "t5",
            _T5 | {"feed_forward_proj": "gated-gelu"},
            "decoder.block.0",
            [*_T5_NAMES, "wi_0", "wo", "wi_1"],
        ),
        ("bart", _BART, "model.decoder.layers.0", [*_BART_NAMES, "fc1", "fc2"]),
    ],
)
def test_rows_are_for_the_decoder_alone(shelf, tmp_path, model_type, sizes, layer, names):
    model = AutoModelForSeq2SeqLM.from_config(
        AutoConfig.for_model(model_type, vocab_size=8, **sizes)
    )
    modules = capacity_of(model).modules
    names = [f"{layer}.{'layer.2.DenseReluDense.' * name.startswith('w')}{name}" for name in names]
    rows, expected = [], {}
    for kind, name in zip((1, 2, 3, 4, 9, 10, 11, 12, 5, 6, 7), names, strict=False):
        outputs, inputs = model.get_submodule(name).weight.shape
        a, b = torch.randn(2, inputs), torch.randn(outputs, 2)
        rows.append((kind, 0, a, b, None))
        expected |= {f"{name}.a": a, f"{name}.b": b}
    for order in (modules, reversed(modules)):
        del shelf.capacity.modules[:]
        shelf.capacity.modules.extend(order)
        torch.testing.assert_close(load_file(shelf.add(save_trtllm(tmp_path, rows)).path), expected)

    fused = (8, 0, rows[4][2], torch.cat([row[3] for row in rows[4:7]]), None)
    stored = load_file(shelf.add(save_trtllm(tmp_path, [fused])).path)
    assert len(stored) == 6 and all(stored[f"{n}.b"].equal(expected[f"{n}.b"]) for n in names[4:7])
    assert "same module" in failure(shelf.add, save_trtllm(tmp_path, [fused, rows[5]])).message
