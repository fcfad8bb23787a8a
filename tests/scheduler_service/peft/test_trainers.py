"""Adapters and folders as trainers really save them."""

import copy
import dataclasses
import json
import shutil
import warnings

import pytest
import torch
from peft import LoraConfig, MontecloraConfig, PeftModel, VeloraConfig

from scheduler_service.peft.formats import peft_config
from tests.scheduler_service.peft.shelf import (
    assert_same_logits,
    edit_config,
    edit_tensors,
    failure,
)
from tests.support.adapters import save_peft

MLX_CONFIG = {"fine_tune_type": "lora", "num_layers": 2, "lora_parameters": {"rank": 8}}


def load_with_peft(model, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()


def test_every_field_of_the_installed_peft_is_classified():
    known = {*peft_config.RULES, *peft_config.UNSUPPORTED, *peft_config.WITHOUT_EFFECT}
    assert {field.name for field in dataclasses.fields(LoraConfig)} <= known


@pytest.mark.parametrize(
    "fields",
    [
        {"unsloth_training_method": "qlora"},
        {"trained_by": {"team": "search", "run": 7}},
        {"use_gradient_checkpointing": "unsloth", "training_config": {"lr": 1e-4}},
        {"peft_version": "9.1.0", "trained_by": "search", "use_something": False},
        {"bias": "all"},
        {"bias": "lora_only"},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"modules_to_save": ["classifier", "score"]},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_fields_that_peft_passes_over_change_nothing(fields, models, shelf, sample):
    plain = shelf.add(sample)
    edit_config(sample, **fields)
    assert shelf.add(sample) == plain
    assert_same_logits(models["llama"], plain, load_with_peft(models["llama"], sample))


@pytest.mark.parametrize(
    "options",
    [{"velora_config": VeloraConfig(num_groups=4)}, {"monteclora_config": MontecloraConfig()}],
    ids=lambda options: next(iter(options)),
)
def test_variants_that_differ_only_in_training_are_plain_lora(options, models, shelf, tmp_path):
    save_peft(tmp_path, models["llama"], target_modules=["q_proj", "up_proj"], **options)
    adapted = load_with_peft(models["llama"], tmp_path)
    assert_same_logits(models["llama"], shelf.add(tmp_path), adapted)


@pytest.mark.parametrize("field", ["use_something", "something_config"])
def test_a_newer_pefts_variant_is_refused_by_name(field, shelf, sample):
    edit_config(sample, peft_version="0.99.0", **{field: {"size": 2}})
    assert failure(shelf.add, sample).message.startswith(f"{field}: ")


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [3]},
        {"target_modules": ["embed_tokens"]},
    ],
)
def test_an_activated_adapter_may_change_nothing_before_its_invocation(
    models, open_shelf, tmp_path, options
):
    save_peft(tmp_path, models["llama"], **{"target_modules": ["q_proj"]} | options)
    edit_config(tmp_path, alora_invocation_tokens=[5])
    assert "before the invocation too" in failure(open_shelf("llama").add, tmp_path).message


def test_a_longer_vocabulary_names_the_setting_that_it_needs(models, open_shelf, tmp_path):
    size = models["llama"].config.vocab_size + 3
    save_peft(tmp_path, models["llama"], target_modules=["q_proj"], vocab_size=size)
    assert "--adapter-extra-vocab-size 3 " in failure(open_shelf("llama").add, tmp_path).message


@pytest.mark.parametrize(
    ("plain", "wrapped"),
    [
        ("base_model.", "_orig_mod.base_model."),
        (".self_attn.", "._checkpoint_wrapped_module.self_attn."),
        (".self_attn.", "._fsdp_wrapped_module.self_attn."),
        (".weight", ".default.weight"),
    ],
)
def test_keys_with_a_training_wrappers_name_are_the_same_adapter(plain, wrapped, shelf, sample):
    expected = shelf.add(sample)
    edit_tensors(sample, lambda old: {key.replace(plain, wrapped): old[key] for key in old})
    assert shelf.add(sample) == expected


def test_a_vision_encoders_modules_pass_only_if_they_were_never_trained(shelf, sample):
    expected, key = shelf.add(sample), "base_model.model.model.visual.blocks.0.attn.qkv"
    untrained = {
        f"{key}.lora_A.weight": torch.ones(4, 8),
        f"{key}.lora_B.weight": torch.zeros(8, 4),
    }
    edit_tensors(sample, lambda tensors: tensors | untrained)
    assert shelf.add(sample) == expected
    edit_tensors(sample, lambda tensors: tensors | {f"{key}.lora_B.weight": torch.eye(8, 4)})
    assert "no such module" in failure(shelf.add, sample).message


def test_an_mlx_adapter_is_called_that(shelf, sample):
    (sample / "adapter_config.json").write_text(json.dumps(MLX_CONFIG))
    assert "an MLX adapter" in failure(shelf.add, sample).message
    (sample / "adapter_model.safetensors").rename(sample / "adapters.safetensors")
    assert "an MLX adapter" in failure(shelf.upload, sample).message
    # A download from the hub brings only the config.
    (sample / "adapters.safetensors").unlink()
    assert "an MLX adapter" in failure(shelf.upload, sample).message


def test_a_run_of_checkpoints_is_called_that_and_its_last_is_suggested(
    shelf, samples, tmp_path, caplog
):
    run = tmp_path / "runs" / "run"
    for step in (500, 1000):
        shutil.copytree(samples[0], run / f"checkpoint-{step}")
    message = failure(shelf.upload, run).message
    assert "a training run's checkpoints (checkpoint-500, checkpoint-1000)" in message
    assert message.endswith(str(run / "checkpoint-1000"))
    assert shelf.add_folder(run.parent) == []
    assert "a training run's checkpoints" in caplog.text
    # A finished run has its final adapter beside the checkpoints.
    shutil.copytree(samples[1], run, dirs_exist_ok=True)
    assert shelf.upload(run) == shelf.add(samples[1])


def test_a_merged_model_and_a_lone_config_are_called_that(shelf, sample):
    (sample / "adapter_model.safetensors").rename(sample / "model.safetensors")
    assert "adapter_model.safetensors is missing" in failure(shelf.upload, sample).message
    (sample / "adapter_config.json").rename(sample / "config.json")
    assert "a whole model" in failure(shelf.upload, sample).message
