"""The tiny checkpoints that quantisation libraries wrote, and ways to look at loaded weights."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from gpu_worker.loading.files import ModelFiles
from gpu_worker.lora.targets import Targets
from gpu_worker.models.registry import read_spec
from gpu_worker.quantization.open_weights import WeightPlan, read_config
from octavo_api.settings.core import WorkerSettings

FOLDER = Path(__file__).parents[1] / "quantized_checkpoints"
SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}
PROMPT = [1, 17, 4, 30, 9, 9, 22, 3, 28, 12, 7, 19]
MODES = ("fp8", "fp8-per-tensor", "int8", "int4", "w8a8")


def probe(num_inputs):
    """Two vectors with no zeros, whose products with a weight stand in for the weight."""
    return torch.arange(1.0, 2 * num_inputs + 1).square().sin().view(num_inputs, 2)


def open_model(folder, dtype=torch.float32, **settings):
    """Its spec, its plan, and its weights with none read yet."""
    files = ModelFiles(str(folder), None)
    config = read_config(files)
    plan = WeightPlan.of(config, WorkerSettings(**settings))
    paths = None if settings.get("random_weights") else files.weight_paths()
    return read_spec(config)[1], plan, plan.open(paths, torch.device("cpu"), dtype)


def load_modules(folder, **settings):
    """The layers' modules, by their names in transformers. Every tensor must have been used."""
    spec, _, weights = open_model(folder, **settings)
    targets = Targets(spec.load(weights))
    assert weights.unused() == []
    modules = (it for it in targets.modules if not (it.is_vocabulary or it.whole().is_norm))
    return {it.name: it for it in modules}


def edited(name, folder, settings=None, tensors=None):
    """A copy of a checkpoint with other settings and tensors.

    The keys of `settings` are dotted paths in quantization_config. `tensors` edits a dict.
    """
    shutil.copytree(FOLDER / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    for path, value in (settings or {}).items():
        *sections, key = ("quantization_config", *path.split("."))
        holder = config
        for section in sections:
            holder = holder[section]
        holder[key] = value
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        stored = load_file(FOLDER / name / "model.safetensors")
        tensors(stored)
        save_file(stored, folder / "model.safetensors")
    return folder


def write_fp8_blocks(folder, size=16):
    """Rewrites a checkpoint in the layout of Qwen's and DeepSeek's published FP8 files."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name and name.endswith(".weight")]:
        blocks = tensors[name].unflatten(0, (-1, size)).unflatten(2, (-1, size))
        scales = torch.exp2((blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil())
        tensors[name] = (blocks / scales).view_as(tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [size, size]}
    (folder / "config.json").write_text(json.dumps(config))
