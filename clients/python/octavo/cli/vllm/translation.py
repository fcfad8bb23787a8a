"""Turns the flags of `vllm serve` into an `octavo serve` command."""

import difflib
import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from octavo.cli.vllm.launch_line import Flags
from octavo.cli.vllm.table import RULES, PassedOverError, RefusedError, Settings, spell
from octavo_api.auth.authenticator import is_local
from octavo_api.settings.core import (
    DEFAULT_HTTP_PORT,
    ENV_PREFIX,
    FIELDS,
    SettingsError,
    check_setting,
    value_type,
)

_SECRETS = ("api_key", "redis", "HF_TOKEN")


@dataclass
class Translation:
    model: str
    settings: Settings = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    # These tell the user where Octavo will not do just what vLLM would.
    notes: list[str] = field(default_factory=list)

    def arguments(self, hides_secrets: bool = False) -> list[str]:
        """Returns the arguments of the `octavo` command."""
        words = ["serve", self.model]
        for name, value in self.settings.items():
            for item in value if isinstance(value, list) else [value]:
                words.append(spell(name, item))
                if not isinstance(item, bool):
                    words.append("HIDDEN" if hides_secrets and name in _SECRETS else str(item))
        return words

    def __str__(self) -> str:
        variables = [
            f"{name}={'HIDDEN' if name in _SECRETS else shlex.quote(value)}"
            for name, value in self.variables.items()
        ]
        return " ".join([*variables, "octavo", shlex.join(self.arguments(hides_secrets=True))])


def translate(flags: Flags, environ: Mapping[str, str]) -> Translation:
    """Raises a SettingsError that names every flag that Octavo cannot honour."""
    flags = dict(flags)
    if not isinstance(model := flags.pop("model", None), str):
        raise SettingsError("give one model, before the flags")
    if flags.get("tokenizer") == model:
        del flags["tokenizer"]
    if key := environ.get("VLLM_API_KEY", "").strip():
        flags.setdefault("api-key", key)
    result, problems = Translation(model), []
    passed_over = defaultdict(list)
    for name, value in flags.items():
        try:
            _record(result, name, _settings_of(name, value))
        except PassedOverError as reason:
            passed_over[str(reason)].append(spell(name, value))
        except SettingsError as error:
            problems.append(str(error))
        except RefusedError as reason:
            problems.append(f"--{name} cannot be honoured: {reason}")
        except (TypeError, ValueError, RecursionError) as error:
            problems.append(f"--{name} has a value that cannot be read: {error}")
    if problems:
        raise SettingsError("\nerror: ".join(problems))
    for why, names in passed_over.items():
        result.notes.append(f"Passing over {', '.join(names)}: {why}.")
    _listen_as_vllm_does(result, environ)
    if "kv_memory_fraction" in result.settings:
        result.notes.append("--kv-memory-fraction is a share of the memory that the weights leave.")
    return result


def _settings_of(name: str, value: Any) -> Settings:
    if name in RULES:
        return RULES[name].translate(value)
    if (own := name.replace("-", "_")) in FIELDS:
        return {own: value}
    close = difflib.get_close_matches(name, RULES, n=1, cutoff=0.85)
    raise RefusedError("it is unknown" + (f"; did you mean --{close[0]}?" if close else ""))


def _record(result: Translation, flag: str, settings: Settings) -> None:
    for name, value in settings.items():
        if value is None:
            continue
        kind = str if name.isupper() else value_type(name)
        if kind is not bool and (value is True or value == [True]):
            raise RefusedError("it needs a value")
        if name.isupper():
            result.variables[name] = str(value)
        else:
            is_text = isinstance(value, str) and kind is not list
            result.settings[name] = check_setting(name, value, f"--{flag}", is_text)


def _listen_as_vllm_does(result: Translation, environ: Mapping[str, str]) -> None:
    """Exposes only HTTP. gRPC gets a free port on loopback, so that servers can share a machine."""
    settings = result.settings

    def is_set(name: str) -> bool:
        return name in settings or bool(environ.get(ENV_PREFIX + name.upper()))

    for name, default in (("http_port", DEFAULT_HTTP_PORT), ("port", 0)):
        if not is_set(name):
            settings[name] = default
    host = settings.get("http_host")
    if not (is_set("http_host") or is_set("host")):
        result.notes.append("Without --host, only this machine can connect.")
    # A variable or a file may have moved gRPC off loopback, where this would open it too.
    is_decided = any(map(is_set, ("api_keys", "allow_unauthenticated", "host", "config")))
    if host and not (is_local(host) or "api_key" in settings or is_decided):
        settings["allow_unauthenticated"] = True
        result.notes.append(f"As in vLLM, whoever reaches {host} is served. Add --api-key.")
        result.notes.append("Without a key, a public name for this machine needs --allowed-host.")
