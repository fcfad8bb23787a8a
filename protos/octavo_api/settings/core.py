"""Every setting, defined once: `max_batch_size` is also `--max-batch-size` and
`OCTAVO_MAX_BATCH_SIZE`. A flag beats a variable, which beats the TOML file."""

import dataclasses
import difflib
import json
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from octavo_api.reply_formats import CALL_FORMATS, REASONING_FORMATS
from octavo_api.settings.access import KeySettings, MutualTlsSettings, ServiceAccessSettings
from octavo_api.settings.fitting import FittingSettings
from octavo_api.settings.fleet import (
    DEFAULT_WORKER_PORT,
    FleetSettings,
    MemberSettings,
)
from octavo_api.settings.kv import KvCacheSettings, KvPoolSettings
from octavo_api.settings.setting import setting
from octavo_api.settings.sizes import parse_size
from octavo_api.settings.speculation import SpeculationSettings
from octavo_api.settings.text_files import read_text
from octavo_api.wire.limits import MAX_PIPELINE_DEPTH

ENV_PREFIX = "OCTAVO_"
DEFAULT_PORT = 50051
DEFAULT_HTTP_PORT = 8000
# The commands read these environment variables themselves. OCTAVO_API_KEY is the key that a client
# sends, so it does not set a server's --api-key.
_OTHER_VARIABLES = ("config", "server", "url", "api_key")

_COUNT = (0, 1 << 32)

S = TypeVar("S")

DEFAULT_BATCH_SIZE = 256
LARGEST_DEFAULT_BATCH_SIZE = 1024


class SettingsError(Exception):
    """A setting is unknown or has a bad value."""


@dataclass(frozen=True)
class HostSettings:
    host: str = setting("127.0.0.1", "Address to listen on, or unix:PATH.")
    drain_seconds: float = setting(
        25.0, "After SIGTERM, how long open requests may take to finish here.", range=(0, 1e6)
    )


@dataclass(frozen=True)
class ListenSettings(HostSettings):
    port: int | None = setting(
        None,
        f"gRPC port; 0 picks a free one. Default: {DEFAULT_PORT}, "
        f"or {DEFAULT_WORKER_PORT} for `octavo worker`.",
        range=(0, 65535),
    )


@dataclass(frozen=True)
class TelemetrySettings:
    log_format: str = setting("text", "text, or json: an object a line.", pattern="text|json")
    otlp_endpoint: str | None = setting(
        None, "URL of an OpenTelemetry collector for traces. Default: OTEL_EXPORTER_OTLP_ENDPOINT."
    )


@dataclass(frozen=True)
class RequestLogSettings(TelemetrySettings):
    log_requests: bool = setting(False, "Log a line as each request ends, without its text.")


@dataclass(frozen=True)
class GatewaySettings:
    http_host: str | None = setting(None, "Address for HTTP, or unix:PATH. Default: --host.")
    http_port: int | None = setting(
        None,
        f"HTTP port; 0 picks a free one. Default: {DEFAULT_HTTP_PORT}, or 0 with --port 0.",
        range=(0, 65535),
    )
    gateway_processes: int | None = setting(
        None,
        "Processes that serve HTTP, all on one port. Default: 1, or --workers for `octavo serve`.",
        range=(1, 256),
    )
    spread_requests: bool = setting(
        False,
        "Send requests to every scheduler that --server names or leads to, and not just to one.",
    )
    generation_config: str = setting(
        "auto",
        "Where sampling defaults come from: auto for the model's generation_config.json, none for "
        "OpenAI's, or another such file or its folder.",
    )
    override_generation_config: str | None = setting(
        None, 'JSON of defaults that beat those, such as {"temperature": 0.6}.', is_json=True
    )
    default_chat_template_kwargs: str | None = setting(
        None, 'JSON of template variables, such as {"enable_thinking": false}.', is_json=True
    )
    allowed_image_host: tuple[str, ...] = setting(
        (), "HOST[:PORT] or *.DOMAIN from which image URLs may be fetched; repeatable."
    )
    image_fetch_seconds: float = setting(
        10.0, "How long fetching all of a request's images may take.", range=(0.01, 1e6)
    )
    tool_call_format: str = setting(
        "auto",
        "How the model writes tool calls: auto to go by the chat template, response_template to go "
        f"by the checkpoint's, or one of {', '.join(CALL_FORMATS)}.",
        pattern="|".join(["auto", "response_template", *CALL_FORMATS]),
    )
    reasoning_format: str = setting(
        "auto",
        "How the model marks its reasoning: auto to go by the chat template, none, or one of "
        f"{', '.join(REASONING_FORMATS)}.",
        pattern="|".join(["auto", "none", *REASONING_FORMATS]),
    )
    resume_seconds: float | None = setting(
        None,
        "How long a request whose scheduler is lost may look for another. "
        "Default: 30 if --server has several, and else 0.",
        range=(0, 1e6),
    )
    max_http_requests: int = setting(
        4096,
        "Most requests in progress for a tenant, who gets fewer while others have some. "
        "More get status 429.",
        range=(1, 1 << 20),
    )
    max_http_body_bytes: int = setting(8 << 20, "Largest request body.", range=(1 << 10, 1 << 30))
    response_store: str = setting(
        "memory",
        "Where /v1/responses keeps responses: memory, or redis to share them among gateways.",
        pattern="memory|redis",
    )
    stored_response_seconds: float = setting(
        86400.0, "A stored response is dropped at this age.", range=(0.01, 1e8)
    )
    stored_response_bytes: int = setting(
        64 << 20,
        "Most that a tenant's stored responses may take; the oldest make room. 0 stores none.",
        range=(0, 1 << 40),
    )
    http_keep_alive_seconds: float = setting(
        15.0, "A stream is never quiet for longer: it gets a comment line.", range=(0.01, 1e6)
    )
    http_stall_seconds: float = setting(
        60.0,
        "A client is dropped if it stops sending or reading for this long, or if its headers "
        "take this long.",
        range=(0.01, 1e6),
    )
    allowed_origin: tuple[str, ...] = setting(
        (), "A web origin, like https://app.example.com, whose pages may call the API; repeatable."
    )
    keyless_adapter_changes: bool = setting(
        False,
        "Without --api-keys, let every HTTP caller change adapters. Otherwise that needs a gateway "
        "on loopback, and a request that names no tenant.",
    )
    health_stall_seconds: float = setting(
        60.0, "A worker whose step takes this long no longer counts as healthy.", range=(0.01, 1e6)
    )


@dataclass(frozen=True)
class AdapterSettings:
    """A worker's adapter caches. The `peft_` names are those of TensorRT-LLM's PeftCacheConfig."""

    adapters: bool = setting(True, "Serve LoRA adapters. Off, they take no memory and no time.")
    max_device_adapters: int = setting(
        1024, "Most adapters on the device at once.", range=(1, 1 << 14)
    )
    adapter_extra_vocab_size: int = setting(
        0,
        "Spare token ids, for adapters whose embedding is longer than the model's.",
        range=(0, 4096),
    )
    peft_max_adapter_size: int = setting(256, "Highest rank.", range=(1, 1024))
    peft_optimal_adapter_size: int = setting(
        8, "A page holds one layer of an adapter of this rank.", range=(1, 1024)
    )
    peft_device_cache_percent: float = setting(
        0.1, "Share of free device memory for adapters, from 0 to 1.", range=(1e-6, 0.99)
    )
    peft_host_cache_size: int | None = setting(
        None, "Host bytes for adapters. Default: a quarter of what is free.", range=(1, 1 << 44)
    )
    peft_num_device_module_layer: int = setting(
        0, "If not 0, the device cache's size in rank-1 units of the widest module.", range=_COUNT
    )
    peft_num_host_module_layer: int = setting(
        0, "If not 0, the host cache's size in those units.", range=_COUNT
    )
    peft_num_put_workers: int = setting(4, "Threads that fill the host cache.", range=(1, 64))
    peft_num_ensure_workers: int = setting(1, "Threads that copy to the device.", range=(1, 64))
    peft_num_copy_streams: int = setting(1, "CUDA streams for those copies.", range=(1, 16))
    peft_max_pages_per_block_host: int = setting(
        24, "Host pages allocated at a time.", range=(1, 1 << 16)
    )
    peft_max_pages_per_block_device: int = setting(
        8, "Most pages in one copy to the device.", range=(1, 1 << 16)
    )


@dataclass(frozen=True)
class WorkerSettings(FittingSettings, SpeculationSettings, AdapterSettings, KvPoolSettings):
    revision: str | None = setting(None, "Branch, tag or commit of a model on the hub.")
    device: str = setting(
        "auto", "auto, cpu, cuda or cuda:N.", pattern=r"auto|cpu|cuda|cuda:[0-9]+"
    )
    dtype: str = setting(
        "auto",
        "auto, float32, float16 or bfloat16. auto is float32 on a CPU and 16 bits on a GPU.",
        pattern="auto|float32|float16|bfloat16",
    )
    max_batch_size: int | None = setting(
        None,
        f"Most sequences in a step. Default: {DEFAULT_BATCH_SIZE}. A large GPU takes up to "
        f"{LARGEST_DEFAULT_BATCH_SIZE} if their KV fits, and a model with recurrent state fewer if "
        "that would take over half of the free memory.",
        range=(1, 4096),
    )
    max_batch_tokens: int | None = setting(
        None,
        "Most tokens in a step. Default: 8192 on a GPU, or twice that with no decoder. On a CPU "
        "512, or 2048 with an encoder.",
        range=(1, 1 << 17),
    )
    max_model_len: int | None = setting(
        None,
        "Most tokens in a prompt and its output. Default: the model's limit, or what fits.",
        range=(2, 1 << 24),
    )
    shared_prefix_attention: str = setting(
        "auto",
        "Read a prefix once for all requests that share it: auto (when it pays), always or never.",
        pattern="auto|always|never",
    )
    logits_processor: tuple[str, ...] = setting(
        (), "NAME=MODULE:ATTRIBUTE: a logits processor that requests may name; repeatable."
    )
    model_impl: str = setting(
        "auto",
        "auto, native or transformers. auto uses transformers' module if Octavo has none.",
        pattern="auto|native|transformers",
    )
    cuda_graphs: bool = setting(True, "Replay small steps as CUDA graphs on a GPU.")
    language_model_only: bool = setting(
        False, "Leave the vision encoder unloaded, which saves memory. Images are then refused."
    )
    pooling: str = setting(
        "auto",
        "lasttoken, mean or cls: give embeddings pooled so, if the model's folder does not say.",
        pattern="auto|lasttoken|mean|cls",
    )
    label_tokens: tuple[str, ...] = setting(
        (), "Rerank by a token's logit, less a second token's if this is repeated: yes, then no."
    )
    random_weights: bool = setting(False, "Make random weights from config.json, for benchmarks.")


@dataclass(frozen=True)
class SchedulerSettings(KvCacheSettings):
    served_model_name: tuple[str, ...] = setting((), "Another name for the model; repeatable.")
    chat_template: str | None = setting(None, "A Jinja file to use in place of the model's own.")
    trust_chat_text: bool = setting(
        False, "Read special tokens that users and tools spell in a chat as those tokens. Unsafe."
    )
    truncate_inputs: bool = setting(
        False, "Cut a text that is too long to embed or score, unless its request says not to."
    )
    metrics_port: int | None = setting(
        None, "Serves the scheduler's /metrics on this port, without a gateway.", range=(0, 65535)
    )
    capacity_policy: str = setting(
        "max-utilization",
        "When a request is admitted: max-utilization, guaranteed-no-evict or static-batch.",
        pattern="max-utilization|guaranteed-no-evict|static-batch",
    )
    chunking_policy: str = setting(
        "first-come",
        "How prompts share a step: first-come, equal-progress, or none, which cuts no prompt.",
        pattern="first-come|equal-progress|none",
    )
    step_target_ms: float | None = setting(
        None,
        "Prompts are cut so that running streams wait about this long for a token. "
        "0 is no limit. Default: 40 on a GPU, 0 on a CPU.",
        range=(0, 1e6),
    )
    adaptive_speculation: bool = setting(
        True, "Draft only as much as is being accepted and the batch leaves time for."
    )
    adapter_dir: str | None = setting(None, "Registers each subfolder as an adapter at start-up.")
    state_dir: str | None = setting(
        None,
        "Where this model's adapters and usage records are kept. "
        "Default: its own folder under --state-home.",
    )
    state_home: str | None = setting(
        None, "Holds a state folder for each model. Default: ~/.local/state/octavo."
    )
    adapter_base: str | None = setting(
        None,
        "The model whose stored adapters to use, if the served one is a revision or a "
        "quantisation of it under another name, or has replaced its weights in a folder.",
    )
    adapter_store_quota: int = setting(
        256 << 30, "Most bytes of stored adapters and uploads.", range=(1, 1 << 50)
    )
    usage_retention_days: int = setting(400, "How long usage records are kept.", range=(1, 36500))
    pipeline_depth: int | None = setting(
        None,
        "Steps in flight at a worker. Default: 2, and up to 4 on a GPU while decodes are many or "
        "brief. With --pp, one more than the stages.",
        range=(1, MAX_PIPELINE_DEPTH),
    )
    step_timeout_seconds: float | None = setting(
        None,
        "A worker with no step done in this time has hung. Default: 30 on a GPU, 600 on a CPU.",
        range=(0.1, 1e6),
    )
    worker_wait_seconds: float = setting(
        120.0, "How long a lost worker's requests wait for another.", range=(0, 1e6)
    )
    max_beam_width: int = setting(64, "Most beams of a request.", range=(1, 256))
    max_sequence_idle_seconds: float = setting(
        180.0,
        "A sequence that waits this long for its client gives up its slot.",
        range=(0.01, 1e6),
    )
    max_callback_seconds: float = setting(
        30.0, "How long a client may take to answer a logits callback.", range=(0.01, 1e6)
    )
    max_compile_seconds: float = setting(
        20.0, "How long a request's guide may take to compile.", range=(0.001, 1e6)
    )
    max_unread_logits_bytes: int = setting(
        2 << 30, "Most bytes of logits that a tenant has yet to read.", range=(1, 1 << 44)
    )
    iter_stats_max_iterations: int = setting(1000, "Steps kept for stats.", range=(0, 1 << 20))
    request_stats_max_iterations: int = setting(
        0, "Steps kept with the stats of each request.", range=(0, 1 << 16)
    )
    max_open_requests: int = setting(
        8192,
        "Most requests that are queued, running or unread for a tenant, who gets fewer while "
        "others have some.",
        range=(1, 1 << 20),
    )
    max_open_bytes: int = setting(
        256 << 20, "Most bytes that those requests' messages total.", range=(1, 1 << 40)
    )


@dataclass(frozen=True)
class LaunchSettings:
    workers: int = setting(1, "Model replicas to start, one on each GPU.", range=(1, 64))
    restart_workers: bool = setting(True, "Start a worker again if it dies after it was ready.")
    gateway: bool = setting(True, "Serve the OpenAI API over HTTP too.")
    add_adapter: tuple[str, ...] = setting(
        (), "NAME=SOURCE: registers an adapter from a folder or the hub at start-up; repeatable."
    )


GROUPS = (
    ListenSettings,
    RequestLogSettings,
    GatewaySettings,
    WorkerSettings,
    SchedulerSettings,
    FleetSettings,
    MemberSettings,
    LaunchSettings,
    ServiceAccessSettings,
    MutualTlsSettings,
    KeySettings,
)
FIELDS = {field.name: field for group in GROUPS for field in dataclasses.fields(group)}


def gather(
    flags: Mapping[str, Any], environ: Mapping[str, str], config: Path | None
) -> dict[str, Any]:
    """Checks and merges the flags, the environment and the file. One file serves every command."""
    values = _read_toml(config) if config else {}
    for variable, text in environ.items():
        name = variable.removeprefix(ENV_PREFIX).lower()
        if variable.startswith(ENV_PREFIX) and name not in _OTHER_VARIABLES:
            _require_known(name, variable)
            # An env file saved on Windows leaves a carriage return on each value.
            if text := text.strip():
                values[name] = check_setting(name, text, variable, is_text=True)
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        _require_known(name, flag)
        if value is not None:
            values[name] = check_setting(name, value, flag)
    return values


def select(group: type[S], values: Mapping[str, Any]) -> S:
    """Returns one group's settings, taken from the gathered values."""
    names = {field.name for field in dataclasses.fields(group)}  # type: ignore[arg-type]
    chosen = {name: value for name, value in values.items() if name in names}
    return group(**{n: tuple(v) if isinstance(v, list) else v for n, v in chosen.items()})


def value_type(name: str) -> type:
    """Returns a setting's type: bool, int, float, str, or list for a list of strings."""
    annotation: Any = FIELDS[name].type
    if get_origin(annotation) is tuple:
        return list
    kind: type = (get_args(annotation) or (annotation,))[0]
    return kind


def _read_toml(path: Path) -> dict[str, Any]:
    if path.suffix in (".yaml", ".yml"):
        raise SettingsError(f"--config takes a TOML file; `octavo vllm serve` reads vLLM's {path}")
    try:
        table = tomllib.loads(read_text(path))
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot read {path}: {error}") from None
    values = {}
    for key, value in table.items():
        name, source = key.replace("-", "_"), f"{key} in {path}"
        if isinstance(value, dict) and not (
            name in FIELDS and FIELDS[name].metadata.get("is_json")
        ):
            raise SettingsError(f"{source} is a table, and settings go at the top level")
        _require_known(name, source)
        if name in values:
            raise SettingsError(f"{source} is set twice")
        values[name] = check_setting(name, value, source)
    return values


def _require_known(name: str, source: str) -> None:
    if name not in FIELDS:
        raise SettingsError(f"{source} is not a setting{_suggestion(name, FIELDS)}")


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def check_setting(name: str, value: Any, source: str, is_text: bool = False) -> Any:
    """Returns the value as the setting's type, or raises a SettingsError that names `source`."""
    # Importing pydantic takes a tenth of a second, and a service gets its settings already checked.
    from octavo_api.settings.checks import checked

    kind = value_type(name)
    if kind is list and is_text:
        value = [item.strip() for item in value.split(",")]
    elif kind is list and isinstance(value, str | tuple):
        value = [value] if isinstance(value, str) else list(value)
    elif FIELDS[name].metadata.get("is_json") and isinstance(value, list | dict):
        value = json.dumps(value, default=str)
    elif kind is int and isinstance(value, str) and (size := parse_size(value)) is not None:
        value, is_text = size, False
    try:
        return checked(FIELDS[name], kind, value, is_text)
    except ValueError as error:
        problem = "must be text that is not empty" if name == "api_key" else error
        raise SettingsError(f"{source} {problem}") from None
