"""Reads the sampling defaults in a generation config, as transformers spells them."""

from collections.abc import Collection, Mapping
from typing import Any

from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.options import OPTIONS

# This maps each key that is read to the field of GenerateRequest that it stands for.
_PATHS = {
    name: f"sampling.{name}"
    for name in (
        *("temperature", "top_p", "top_k", "min_p"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    )
} | {"max_new_tokens": "max_tokens"}
_WHOLE_NUMBERS = ("top_k", "max_new_tokens")
_LARGEST = (1 << 31) - 1

KEYS = (*_PATHS, "do_sample")
SamplingDefaults = dict[str, float]


def read_sampling_defaults(config: Mapping[str, Any]) -> tuple[SamplingDefaults, list[str]]:
    """Returns the usable values, and a description of each that is out of range.

    Other keys are passed over. `"do_sample": false` asks for greedy decoding, so it becomes a
    temperature of 0.
    """
    defaults, problems = {}, []
    for key, path in _PATHS.items():
        if (value := config.get(key)) is None:
            continue
        # vLLM's users write -1 for no top-k.
        value = 0 if (key, value) == ("top_k", -1) else value
        if _is_allowed(value, path) and (key not in _WHOLE_NUMBERS or value == int(value)):
            defaults[key] = int(value) if key in _WHOLE_NUMBERS else value
        else:
            problems.append(f"{key} cannot be {value!r:.60}")
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    elif config.get("do_sample") is True:
        defaults.setdefault("temperature", 1)
    return defaults, problems


def apply_sampling_defaults(
    request: GenerateRequest, defaults: SamplingDefaults, keys: Collection[str]
) -> None:
    """Sets the fields that `keys` stand for, if they have defaults. It never raises max_tokens."""
    for key, value in defaults.items():
        if key not in keys:
            continue
        if key != "max_new_tokens":
            setattr(request.sampling, key, value)
        elif not request.HasField("max_tokens") or value < request.max_tokens:
            request.max_tokens = max(int(value), request.sampling.min_tokens)
            request.clamp_max_tokens = True


def _is_allowed(value: Any, path: str) -> bool:
    allowed = OPTIONS[path].range
    assert allowed
    if type(value) not in (int, float) or (value == allowed.low and not allowed.includes_low):
        return False
    return bool(allowed.low <= value <= (allowed.high or _LARGEST))
