"""adapter_config.json. A field is honoured, known not to matter, or refused by name."""

import json
import math
from collections.abc import Callable
from typing import Any, BinaryIO

from octavo_api.adapter_folder import PEFT_CONFIG
from scheduler_service.peft.formats.patterns import Patterns
from scheduler_service.peft.refusals import refuse

MAX_CONFIG_BYTES = 1 << 20
_MAX_NUMBER = 1e9

_WITHOUT_EFFECT = {
    # Descriptions. A task's own head shows up as tensors, which are judged themselves.
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "task_type",
    # Training and loading only.
    "inference_mode",
    "lora_dropout",
    "runtime_config",
    # A and B are saved alike either way, and peft corrects it to suit each layer.
    "fan_in_fan_out",
    # Settings of features that another field switches on.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_core",
    "qalora_group_size",
}
# The others move part of the base weights into the adapter.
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


_Rule = tuple[Callable[[Any], bool], str]
_FLAG: _Rule = (lambda value: value in (None, True, False), "must be true or false")
_NAMES: _Rule = (_one_or_more(str), "must be a string or a list of strings")
_LIST: _Rule = (
    lambda value: value is None or _is_list_of(str, value),
    "must be a list of strings",
)
_RULES: dict[str, _Rule] = {
    "peft_version": (lambda value: value is None or type(value) is str, "must be a string"),
    "peft_type": (lambda value: value == "LORA", 'only "LORA" is supported'),
    "r": (_is_rank, "must be a positive integer"),
    "lora_alpha": (_is_alpha, "must be a finite number"),
    "rank_pattern": (_map_to(_is_rank), "must map patterns to positive integers"),
    "alpha_pattern": (_map_to(_is_alpha), "must map patterns to finite numbers"),
    "use_rslora": _FLAG,
    "use_dora": _FLAG,
    "ensure_weight_tying": _FLAG,
    "target_modules": _NAMES,
    "exclude_modules": _NAMES,
    "layers_pattern": _NAMES,
    "layers_to_transform": (_one_or_more(int), "must be an integer or a list of integers"),
    "modules_to_save": _LIST,
    "target_parameters": _LIST,
    "bias": (lambda value: value in (None, "none"), 'only "none" is supported'),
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
        for field, value in self._values.items():
            if field in _RULES:
                is_valid, problem = _RULES[field]
                if not is_valid(value):
                    raise refuse(field, f"is {json.dumps(value):.60}; {problem}")
            elif value and field not in _WITHOUT_EFFECT:
                raise refuse(field, f"this field of {PEFT_CONFIG} is not supported")
        self._patterns = Patterns()
        self.uses_dora = bool(self._values.get("use_dora"))
        self.ties_weights = bool(self._values.get("ensure_weight_tying"))
        self.has_target_parameters = bool(self._values.get("target_parameters"))
        # That release, the first to record itself, took experts for [experts, inputs, outputs].
        self.transposes_experts = (self._values.get("peft_version") or "").startswith("0.18.")

    def rank(self, name: str) -> int:
        return int(self._by_pattern("rank_pattern", name, self._values["r"]))

    def scale(self, name: str, rank: int) -> float:
        alpha = float(self._by_pattern("alpha_pattern", name, self._values["lora_alpha"]))
        return alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def saves(self, name: str) -> bool:
        return name.endswith(tuple(self._values.get("modules_to_save") or ()))

    def targets_parameter(self, name: str) -> bool:
        """peft applies neither exclude_modules nor layers_to_transform to these."""
        return self._selects("target_parameters", name)

    def field_that_omits(self, name: str) -> str | None:
        """The field, if any, for which peft would leave this module's A and B unused."""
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
