"""Decides the sampling settings and template variables of a request that does not give its own.

From weakest to strongest, a sampling setting comes from OpenAI's defaults, the model's generation
config, the operator's flags, the adapter's generation config, and the request.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from octavo_api.sampling_defaults import (
    KEYS,
    SamplingDefaults,
    apply_sampling_defaults,
    read_sampling_defaults,
)
from octavo_api.settings.core import GatewaySettings, SettingsError
from octavo_api.settings.text_files import read_text
from octavo_api.v1.request_pb2 import DECODING_MODE_BEAM_SEARCH, GenerateRequest

_NOT_FOR_BEAMS = ("temperature", "top_p", "top_k", "min_p")


@dataclass(frozen=True)
class RequestDefaults:
    sampling: SamplingDefaults
    # An operator's max_new_tokens is a limit too, as it is in vLLM.
    max_tokens_limit: int | None
    template_variables: dict[str, Any]
    # These describe the values in the model's own file that are out of range, and so unused.
    problems: list[str]

    @classmethod
    def of(cls, settings: GatewaySettings, model_config: str = "") -> Self:
        """`model_config` is the model's generation config. Bad settings raise SettingsError."""
        flag = "--override-generation-config"
        overrides = _json_object(flag, settings.override_generation_config)
        if unknown := sorted(overrides.keys() - KEYS):
            raise SettingsError(f"{flag} takes {', '.join(KEYS)}, not {', '.join(unknown)}")
        source = settings.generation_config
        own = {} if source in ("auto", "none") else _read_file(source)
        operators = own | _checked(flag, overrides)
        config = json.loads(model_config) if model_config and source == "auto" else {}
        models, problems = read_sampling_defaults(config)
        variables = settings.default_chat_template_kwargs
        return cls(
            models | operators,
            int(operators.get("max_new_tokens", 0)) or None,
            _json_object("--default-chat-template-kwargs", variables),
            problems,
        )

    def apply(self, request: GenerateRequest, given: Collection[str]) -> None:
        """Sets what is not among the `given` fields.

        Only the scheduler knows which version of an adapter answers, so it applies that one's.
        """
        keys = set(KEYS).difference(given)
        if request.sampling.mode == DECODING_MODE_BEAM_SEARCH:
            keys.difference_update(_NOT_FOR_BEAMS)
        if request.HasField("max_tokens"):
            keys.discard("max_new_tokens")
        apply_sampling_defaults(request, self.sampling, keys)
        if request.HasField("lora"):
            request.lora.defaulted_keys.extend(sorted(keys))
        if self.max_tokens_limit:
            request.max_tokens = min(request.max_tokens, self.max_tokens_limit)


@cache
def _read_file(source: str) -> SamplingDefaults:
    """Reads the file once, since it may be gone when the gateway next connects to a scheduler."""
    path, flag = Path(source).expanduser(), "--generation-config"
    try:
        text = read_text(path / "generation_config.json" if path.is_dir() else path)
    except (OSError, ValueError) as error:
        raise SettingsError(f"{flag} must be auto, none, a file or a folder: {error}") from None
    return _checked(flag, _json_object(flag, text))


def _checked(flag: str, config: dict[str, Any]) -> SamplingDefaults:
    values, problems = read_sampling_defaults(config)
    if problems:
        raise SettingsError(f"in {flag}, {problems[0]}")
    return values


def _json_object(flag: str, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{flag} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise SettingsError(f"{flag} must be a JSON object")
    return value
