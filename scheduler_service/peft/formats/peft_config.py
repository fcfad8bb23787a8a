"""Reads adapter_config.json. A field that would change the answers is honoured or refused."""

import json
import math
import re
from collections.abc import Callable
from typing import Any, BinaryIO

from octavo_api.adapter_folder import MLX_CONFIG_FIELD, MLX_PROBLEM, PEFT_CONFIG
from scheduler_service.peft.formats.patterns import Patterns
from scheduler_service.peft.refusals import refuse

MAX_CONFIG_BYTES = 1 << 20
_MAX_NUMBER = 1e9
_MAX_INVOCATION = 1024

# The fields of peft's LoraConfig that never change what a saved adapter computes.
WITHOUT_EFFECT = {
    # These only describe it. They tell what a task's own head is for, but the head shows up as
    # tensors, which are checked themselves.
    "auto_mapping",
    "base_model_name_or_path",
    "peft_version",
    "revision",
    "task_type",
    # Trained biases show up as tensors too. On a model without biases there are none.
    "bias",
    # These apply only while training or loading.
    "inference_mode",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "monteclora_config",
    "runtime_config",
    "velora_config",
    # A and B are saved in the same way whatever this says, and peft corrects it for each layer.
    "fan_in_fan_out",
    # These configure features that another field switches on.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "qalora_group_size",
}
# The fields of LoraConfig that, when set, make an adapter something other than plain LoRA.
UNSUPPORTED = {
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
}
# The tables here cover every field up to this release of peft.
_NEWEST_KNOWN_PEFT = (0, 22)
# peft names a field like this when it switches on a variant of LoRA.
_VARIANT_FIELD = re.compile(r"use_\w+|\w+_config")
# Every other initialisation moves part of the base weights into the adapter.
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")


def _is_rank(value: Any) -> bool:
    return type(value) is int and 0 < value <= _MAX_NUMBER


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= _MAX_NUMBER


def _is_list_of(kind: type, value: Any) -> bool:
    return type(value) is list and all(type(item) is kind for item in value)


def _one_or_more(kind: type) -> Callable[[Any], bool]:
    return lambda value: value is None or type(value) is kind or _is_list_of(kind, value)


def _map_to(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: (
        value is None or (type(value) is dict and all(map(is_valid, value.values())))
    )


def _keeps_the_base(value: Any) -> bool:
    return value in (None, True, False) or str(value).lower() in _INITS_THAT_KEEP_THE_BASE


def _are_token_ids(value: Any) -> bool:
    return _is_list_of(int, value) and all(0 <= item < 1 << 31 for item in value)


_Rule = tuple[Callable[[Any], bool], str]
_FLAG: _Rule = (lambda value: value in (None, True, False), "must be true or false")
_NAMES: _Rule = (_one_or_more(str), "must be a string or a list of strings")
_LIST: _Rule = (
    lambda value: value is None or _is_list_of(str, value),
    "must be a list of strings",
)
# The fields that are honoured, and the values that each may have.
RULES: dict[str, _Rule] = {
    "peft_type": (lambda value: value == "LORA", 'only "LORA" is supported'),
    "r": (_is_rank, "must be a positive integer"),
    "lora_alpha": (_is_alpha, "must be a finite number"),
    "rank_pattern": (_map_to(_is_rank), "must map patterns to positive integers"),
    "alpha_pattern": (_map_to(_is_alpha), "must map patterns to finite numbers"),
    "use_rslora": _FLAG,
    "use_dora": _FLAG,
    "lora_bias": _FLAG,
    "alora_invocation_tokens": (
        lambda value: value is None or (_are_token_ids(value) and len(value) <= _MAX_INVOCATION),
        f"must be a list of up to {_MAX_INVOCATION} token ids",
    ),
    "trainable_token_indices": (
        lambda value: _are_token_ids(value) or _map_to(_are_token_ids)(value),
        "must be a list of token ids, or map modules to such lists",
    ),
    "ensure_weight_tying": _FLAG,
    "target_modules": _NAMES,
    "exclude_modules": _NAMES,
    "layers_pattern": _NAMES,
    "layers_to_transform": (_one_or_more(int), "must be an integer or a list of integers"),
    "modules_to_save": _LIST,
    "target_parameters": _LIST,
    "init_lora_weights": (
        _keeps_the_base,
        "this method may change the base weights. Save the adapter as plain LoRA, with "
        "peft's path_initial_model_for_weight_conversion",
    ),
}


class PeftConfig:
    """Its methods take a module's name as the adapter's file spells it, as peft's rules do."""

    def __init__(self, file: BinaryIO) -> None:
        defaults: dict[str, Any] = {"peft_type": None, "r": 8, "lora_alpha": 8}
        self._values = defaults | _parse(file)
        if MLX_CONFIG_FIELD in self._values and not self._values["peft_type"]:
            raise refuse(PEFT_CONFIG, MLX_PROBLEM)
        release = _release(self._values.get("peft_version"))
        for field, value in self._values.items():
            _check_field(field, value, is_from_newer_peft=release > _NEWEST_KNOWN_PEFT)
        self._patterns = Patterns()
        self.uses_dora = bool(self._values.get("use_dora"))
        self.has_lora_bias = bool(self._values.get("lora_bias"))
        self.invocation_tokens = tuple(self._values.get("alora_invocation_tokens") or ())
        self.ties_weights = bool(self._values.get("ensure_weight_tying"))
        mapping = self._values.get("auto_mapping")
        trained = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
        self.classifies_sequences = self._values.get("task_type") == "SEQ_CLS" or trained.endswith(
            "ForSequenceClassification"
        )
        # peft 0.18 took the experts' weights to be [experts, inputs, outputs].
        self.transposes_experts = release == (0, 18)

    def rank(self, name: str) -> int:
        return int(self._by_pattern("rank_pattern", name, self._values["r"]))

    def scale(self, name: str, rank: int) -> float:
        alpha = float(self._by_pattern("alpha_pattern", name, self._values["lora_alpha"]))
        return alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def saves(self, name: str) -> bool:
        return name.endswith(tuple(self._values.get("modules_to_save") or ()))

    def trained_token_ids(self, name: str, is_embedding: bool) -> tuple[int, ...]:
        """Returns the rows that trainable_token_indices names. A bare list is the embedding's."""
        wanted = self._values.get("trainable_token_indices") or {}
        if isinstance(wanted, list):
            return tuple(wanted) if is_embedding else ()
        return next((tuple(ids) for ending, ids in wanted.items() if name.endswith(ending)), ())

    def targets_parameter(self, name: str) -> bool:
        """peft applies neither exclude_modules nor layers_to_transform to these."""
        return self._selects("target_parameters", name)

    def field_that_omits(self, name: str) -> str | None:
        """Returns the field, if any, that makes peft leave this module's A and B unused."""
        targets = self._values.get("target_modules")
        if self._selects("exclude_modules", name):
            return "exclude_modules"
        if self.saves(name):
            return "modules_to_save"
        if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
            return None
        if not self._selects("target_modules", name):
            return "target_modules"
        if isinstance(targets, list) and name not in targets and not self._is_in_layers(name):
            return "layers_to_transform"
        return None

    def _by_pattern(self, field: str, name: str, default: float) -> Any:
        choices = self._values.get(field) or {}
        for pattern, value in choices.items():
            if self._patterns.match(field, pattern, name, r"(.*\.)?({})$"):
                return value
        return choices.get(name, default)

    def _selects(self, field: str, name: str) -> bool:
        wanted = self._values.get(field) or []
        if isinstance(wanted, str):
            return bool(self._patterns.match(field, wanted, name))
        dotted = f".{name}"
        return any(dotted.endswith(f".{ending}") for ending in wanted)

    def _is_in_layers(self, name: str) -> bool:
        layers = self._values.get("layers_to_transform")
        if layers is None or layers == []:
            return True
        patterns = self._values.get("layers_pattern") or [r"[^.]*"]
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            frame = r"(?:^|.*?\.)(?:{})\.(?P<layer>\d+)\."
            if found := self._patterns.match("layers_pattern", pattern, name, frame):
                wanted = layers if isinstance(layers, list) else [layers]
                return found["layer"] in map(str, wanted)
        return False


def _check_field(field: str, value: Any, *, is_from_newer_peft: bool) -> None:
    """Trainers add fields of their own. peft passes over those, and so does this."""
    is_variant = _VARIANT_FIELD.fullmatch(field) and field not in WITHOUT_EFFECT
    if field in RULES:
        is_valid, problem = RULES[field]
        if not is_valid(value):
            raise refuse(field, f"is {json.dumps(value):.60}; {problem}")
    elif value and field in UNSUPPORTED:
        raise refuse(field, f"this field of {PEFT_CONFIG} is not supported")
    elif value and is_from_newer_peft and is_variant:
        raise refuse(field, "may switch on a variant of LoRA that is newer than this release")


def _release(version: Any) -> tuple[int, int]:
    found = re.match(r"(\d{1,9})\.(\d{1,9})", str(version))
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _parse(file: BinaryIO) -> dict[str, Any]:
    data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise refuse(PEFT_CONFIG, f"is over the limit of {MAX_CONFIG_BYTES} bytes")
    try:
        # Given bytes, json works out the encoding and skips a byte order mark.
        values = json.loads(data)
    except (RecursionError, ValueError) as error:
        raise refuse(PEFT_CONFIG, f"is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise refuse(PEFT_CONFIG, "must hold a JSON object")
    return values
