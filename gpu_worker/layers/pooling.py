"""From an encoder's hidden states to one vector, as a sentence-transformers folder describes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.layers.attention import ForwardStep
from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles, content_digest
from gpu_worker.loading.weights import Checkpoint
from octavo_api.runtime.process import StartupError

# The keys are the flags of older config files, in the order in which their vectors are joined.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "torch.nn.modules.activation.Tanh": torch.tanh,
    "torch.nn.modules.linear.Identity": lambda x: x,
}


class _Dense(NamedTuple):
    path: Path
    shape: tuple[int, int]
    has_bias: bool
    activation: str


@dataclass(frozen=True)
class PoolingPlan:
    """The default is what sentence-transformers gives a folder that has no modules.json."""

    size: int
    modes: tuple[str, ...] = ("mean",)
    stages: tuple[_Dense | None, ...] = ()  # None normalises
    max_tokens: int | None = None
    lowercases: bool = False

    def digest(self) -> bytes:
        steps = [self.modes, *(it and it.activation for it in self.stages)]
        return repr(steps).encode() + content_digest([it.path for it in self.stages if it])


def read_pooling(files: ModelFiles, hidden_size: int) -> PoolingPlan:
    if not (modules := files.read_json_list("modules.json")):
        return PoolingPlan(hidden_size)
    listed = [Config(it, file="modules.json") for it in modules]
    kinds = [it.get("type", str).rpartition(".")[2] for it in listed]
    if kinds[:2] != ["Transformer", "Pooling"] or listed[0].values.get("path"):
        raise StartupError(f"modules.json must start with the model and its Pooling, not {kinds}")

    def read(name: str) -> Config:
        return Config(files.read_json(name, is_required=name.endswith("/config.json")), file=name)

    read("config_sentence_transformers.json").forbid("default_prompt_name", "truncate_dim")
    modes = _read_modes(read(f"{listed[1].get('path', str)}/config.json"))
    size, stages = len(modes) * hidden_size, list[_Dense | None]()
    for module, kind in zip(listed[2:], kinds[2:], strict=True):
        if kind == "Normalize":
            stages.append(None)
        elif kind == "Dense":
            folder = module.get("path", str)
            stages.append(dense := _read_dense(read(f"{folder}/config.json"), files, folder, size))
            size = dense.shape[0]
        else:
            module.refuse("type", "after Pooling, supported: Dense, Normalize")
    own = read("sentence_bert_config.json")
    limit, lowercases = own.optional("max_seq_length", int), own.get("do_lower_case", bool, False)
    # Newer folders keep the limit with the tokenizer, where a huge number stands for none.
    kept = read("tokenizer_config.json").values.get("model_max_length")
    if limit is None and type(kept) is int and 0 < kept < 1 << 31:
        limit = kept
    return PoolingPlan(size, modes, tuple(stages), limit, lowercases)


def _read_modes(config: Config) -> tuple[str, ...]:
    named = config.values.get("pooling_mode")
    flagged = [mode for flag, mode in _MODES.items() if config.values.get(f"pooling_mode_{flag}")]
    modes = [named] if isinstance(named, str) else config.names("pooling_mode") or flagged
    if not modes or not set(modes) <= set(_MODES.values()):
        config.refuse("pooling_mode", f"supported: {', '.join(_MODES.values())}")
    return tuple(modes)


def _read_dense(config: Config, files: ModelFiles, folder: str, num_inputs: int) -> _Dense:
    config.require("in_features", num_inputs)
    config.forbid("use_residual")
    for key in ("module_input_name", "module_output_name"):
        config.require(key, "sentence_embedding")
    if not (path := files.first_of([f"{folder}/model.safetensors"])):
        raise StartupError(f"modules.json lists {folder}, which has no model.safetensors")
    activation = config.require("activation_function", *_DENSE_ACTIVATIONS)
    shape = (config.get("out_features", int), num_inputs)
    return _Dense(path, shape, config.get("bias", bool, True), activation)


class Pooling:
    def __init__(self, plan: PoolingPlan, device: torch.device) -> None:
        self._modes = plan.modes
        self._stages = [_load_dense(it, device) if it else F.normalize for it in plan.stages]

    def __call__(self, hidden: Tensor, step: ForwardStep) -> Tensor:
        hidden = hidden.float()
        x = torch.cat([_pool(mode, hidden, step) for mode in self._modes], dim=1)
        for stage in self._stages:
            x = stage(x)
        return x


def _load_dense(dense: _Dense, device: torch.device) -> Callable[[Tensor], Tensor]:
    weights = Checkpoint([dense.path], device, torch.float32)
    weight = weights.read("linear.weight", *dense.shape)
    bias = weights.read("linear.bias", dense.shape[0]) if dense.has_bias else None
    return lambda x: _DENSE_ACTIVATIONS[dense.activation](F.linear(x, weight, bias))


def _pool(mode: str, hidden: Tensor, step: ForwardStep) -> Tensor:
    starts, counts = step.rows.query_starts, step.inputs.context_lens[:, None]
    if mode in ("cls", "lasttoken"):
        return hidden.index_select(0, starts[:-1] if mode == "cls" else step.inputs.last_tokens)
    if mode == "weightedmean":
        hidden, counts = hidden * (step.inputs.positions[:, None] + 1), counts * (counts + 1) / 2
    # The check would make the host wait.
    pooled = torch.segment_reduce(
        hidden, "max" if mode == "max" else "sum", offsets=starts, unsafe=True
    )
    if mode == "max":
        return pooled
    return pooled / (counts.sqrt() if mode == "mean_sqrt_len_tokens" else counts)
