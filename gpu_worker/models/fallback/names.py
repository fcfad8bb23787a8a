"""Gives a checkpoint's tensors the names that transformers' module has for them."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from gpu_worker.loading.tensor_files import Header, StoredTensor
from gpu_worker.loading.weights import HEAD


class Renamer:
    """Follows transformers' own rules for the model, and calls the head what our layers call it."""

    def __init__(self, module: PreTrainedModel, head_name: str) -> None:
        rules = get_model_conversion_mapping(module)
        self._module, self._head_name = module, head_name
        self._renamings = [it for it in rules if isinstance(it, WeightRenaming)]
        # Our loader of experts stacks them itself, as it quantises and divides them.
        converters = (it for it in rules if isinstance(it, WeightConverter))
        self._converters = [it for it in converters if "*" not in "".join(it.source_patterns)]
        self._expected = module.state_dict()
        self._owners = {name.rpartition(".")[0] for name in self._expected}

    def __call__(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        renamed: dict[str, StoredTensor] = {}
        conversions: dict[str, _Conversion] = {}
        for key, tensor in stored.items():
            name, pattern = rename_source_key(key, self._renamings, self._converters)
            if self._is_known(key) and not self._is_known(name):
                name, pattern = key, None
            name = self._with_prefix(name)
            if pattern is None or name not in self._expected:
                renamed[name] = tensor
                continue
            rule = next(it for it in self._converters if pattern in it.source_patterns)
            conversion = conversions.setdefault(name, _Conversion(rule, name, self._module, {}))
            conversion.sources[pattern] = tensor
        for first, conversion in conversions.items():
            for target in (targets := conversion.rule.target_patterns):
                name = first.replace(targets[0], target)
                renamed[name] = _Converted(conversion, name, tuple(self._expected[name].shape))
        return {self.for_our_head(name): tensor for name, tensor in renamed.items()}

    def for_our_head(self, name: str) -> str:
        owner, _, last = name.rpartition(".")
        return f"{HEAD}.{last}" if owner == self._head_name else name

    def _is_known(self, name: str) -> bool:
        """A quantised module has other tensors than transformers', and experts lie a level down."""
        return name.rpartition(".")[0] in self._owners or (
            ".experts." in name and f"{name.partition('.experts.')[0]}.experts" in self._owners
        )

    def _with_prefix(self, name: str) -> str:
        """A model that was saved without its head lacks the first part of each name."""
        longer = f"{self._module.base_model_prefix}.{name}"
        return longer if self._is_known(longer) and not self._is_known(name) else name


@dataclass(frozen=True)
class _Conversion:
    """A rule that splits, joins or transposes stored tensors, with those that it applies to."""

    rule: WeightConverter
    name: str  # of its first result
    module: PreTrainedModel
    sources: dict[str, StoredTensor]

    def results(self) -> dict[str, Any]:
        rule = copy.deepcopy(self.rule)
        for pattern, tensor in self.sources.items():
            rule.add_tensor(self.name, pattern, pattern, tensor.read)
        results: dict[str, Any] = rule.convert(self.name, self.module, self.module.config)
        return results


@dataclass(frozen=True)
class _Converted:
    conversion: _Conversion
    name: str
    shape: tuple[int, ...]

    def header(self) -> Header:
        return Header(next(iter(self.conversion.sources.values())).header().dtype, self.shape)

    def read(self, index: tuple[slice, ...] = ()) -> Tensor:
        result = self.conversion.results()[self.name]
        tensor: Tensor = result[0] if isinstance(result, list) else result
        return tensor[index].clone(memory_format=torch.contiguous_format)
