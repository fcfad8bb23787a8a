import hashlib
import json

import pytest
import torch

from octavo_api.adapter_format import read_modules
from tests.scheduler_service.peft.shelf import (
    assert_same_logits,
    edit_config,
    edit_tensors,
    failure,
)
from tests.support.adapters import save_peft

ALL = {"target_modules": "all-linear"}
Q = {"target_modules": ["q_proj"]}
ENDS = {"target_modules": ["embed_tokens", "lm_head"]}
GPT2 = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
TYING = {"ensure_weight_tying": True}
KINDS = {
    "plain": ("llama", ALL),
    "float64": ("llama", ALL | {"dtype": torch.float64}),
    "float16": ("llama", ALL | {"dtype": torch.float16}),
    "bfloat16": ("llama", ALL | {"dtype": torch.bfloat16}),
    "rslora": ("llama", ALL | {"r": 16, "lora_alpha": 16, "use_rslora": True}),
    "dora": ("llama", ALL | {"use_dora": True}),
    "patterns": (
        "llama",
        ALL
        | {
            "use_rslora": True,
            "rank_pattern": {"q_proj": 2, r"layers\.1\..*_proj": 7, "proj": 9},
            "alpha_pattern": {"^model.layers.0.mlp.up_proj": 3, "(k|v)_proj": 0.5},
        },
    ),
    "one layer": ("llama", Q | {"layers_to_transform": 0}),
    "named layers": ("llama", Q | {"layers_to_transform": [1], "layers_pattern": "layers"}),
    "regex targets": ("llama", {"target_modules": r".*\.mlp\..*j", "exclude_modules": ["up_proj"]}),
    "ends": ("llama", ENDS),
    "ends of a tied model": ("tied", ENDS),
    "dora ends": ("tied", ENDS | {"use_dora": True}),
    "saved head": ("tied", Q | {"modules_to_save": ["lm_head"]}),
    "saved embedding": ("tied", Q | {"modules_to_save": ["embed_tokens"]}),
    "saved ends": ("llama", Q | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "copies of the base": ("llama", Q | {"save": {"save_embedding_layers": True}}),
    "saved head and copies": (
        "tied",
        Q | {"modules_to_save": ["lm_head"], "save": {"save_embedding_layers": True}},
    ),
    "tied targets": ("tied", TYING | {"target_modules": ["embed_tokens"]}),
    "tied saved modules": ("tied", TYING | Q | {"modules_to_save": ["embed_tokens"]}),
    "nothing to tie": ("llama", TYING | Q | {"modules_to_save": ["embed_tokens"]}),
    "gpt2": ("gpt2", GPT2),
    "gpt2 dora": ("gpt2", GPT2 | {"use_dora": True}),
    "gpt2 ends": ("gpt2", {"target_modules": ["wte", "c_fc", "lm_head"]}),
}


@pytest.mark.parametrize(("model", "options"), KINDS.values(), ids=KINDS)
def test_the_stored_file_gives_pefts_logits(model, options, models, open_shelf, tmp_path):
    adapted = save_peft(tmp_path, models[model], **options)
    assert_same_logits(models[model], open_shelf(model).add(tmp_path), adapted)


@pytest.mark.parametrize(("name", "options"), [("llama", ALL), ("gpt2", GPT2)])
def test_an_adapter_for_the_bare_model(name, options, models, open_shelf, tmp_path):
    model = models[name]
    patterns = {"alpha_pattern": {r"^(h|layers)\.1\..*": 1}}
    bare = save_peft(tmp_path, model.base_model, **options, **patterns)

    def adapted(tokens):
        output = bare(tokens)
        output.logits = model.lm_head(output.last_hidden_state)
        return output

    assert_same_logits(model, open_shelf(name).add(tmp_path), adapted)


def test_both_spellings_of_doras_magnitude_agree(models, shelf, tmp_path):
    save_peft(tmp_path, models["llama"], use_dora=True, **Q)
    first = shelf.add(tmp_path)
    edit_tensors(tmp_path, lambda t: {k.replace("vector", "vector.weight"): t[k] for k in t})
    assert shelf.add(tmp_path).digest == first.digest


def test_the_digest_follows_the_result_alone(shelf, sample):
    first = shelf.add(sample)
    assert first.digest == hashlib.sha256(first.path.read_bytes()).hexdigest()
    assert (first.num_bytes, first.max_rank) == (first.path.stat().st_size, 4)
    edit_config(sample, lora_dropout=0.5, lora_alpha=8.0, from_the_future=None)
    edit_tensors(sample, lambda tensors: {key: value.double() for key, value in tensors.items()})
    assert shelf.add(sample).digest == first.digest
    edit_config(sample, lora_alpha=9)
    assert shelf.add(sample).digest != first.digest


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding, shelf, sample):
    first = shelf.add(sample)
    path = sample / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert shelf.add(sample).digest == first.digest


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_saved_base_is_recognised_in_the_workers_dtype(dtype, models, open_shelf, tmp_path):
    save_peft(tmp_path, models["llama"], **ENDS)
    shelf = open_shelf(dtype=dtype)
    head = read_modules(shelf.add(tmp_path).path.read_bytes())["lm_head"]
    assert head.tensors.keys() == {"a", "b"}
    served = shelf.capacity.modules[-1]
    assert head.base_digests[str(dtype).removeprefix("torch.")] == served.weight_digest.hex()
    served.weight_digest = bytes(32)
    assert "lm_head: the weight saved" in failure(shelf.acquire, "a").message
    assert "lm_head.base_layer.weight" in failure(shelf.add, tmp_path).message
