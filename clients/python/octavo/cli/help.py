"""Groups a command's flags into sections in its help, with the common ones first."""

import inspect
from typing import Any

from typer.core import TyperCommand

from octavo_api.settings import access, core, fitting, fleet, kv, speculation

_FIRST, _LAST = "Options", "Other settings"
# A section lists settings by name, or by the class that declares them. A name takes precedence.
_SECTIONS: dict[str, tuple[str | type, ...]] = {
    "Common settings": (
        *("host", "port", "http_port", "api_key", "api_keys", "served_model_name", "device"),
        "dtype",
        *("quantization", "tp", "workers", "max_model_len", "max_batch_size", "adapter_dir"),
    ),
    "Model": (core.WorkerSettings, "chat_template", "trust_chat_text", "truncate_inputs"),
    "Parallelism and memory": (fitting.FittingSettings,),
    "Scheduling and request limits": (core.SchedulerSettings, "max_batch_tokens"),
    "KV cache": (kv.KvPoolSettings, kv.KvCacheSettings),
    "LoRA adapters": (
        core.AdapterSettings,
        *("add_adapter", "state_dir", "state_home", "adapter_base", "adapter_store_quota"),
    ),
    "Speculative decoding": (speculation.SpeculationSettings, "adaptive_speculation"),
    "HTTP gateway": (core.GatewaySettings, "gateway", "allowed_host"),
    "TLS and authentication": (
        access.TlsSettings,
        access.MutualTlsSettings,
        access.ServiceAccessSettings,
    ),
    "Processes and the fleet": (
        *(core.HostSettings, core.LaunchSettings, fleet.FleetSettings, fleet.RoutingSettings),
        *(fleet.RedisSettings, fleet.AdvertSettings, "role"),
    ),
    "Logs, metrics and traces": (
        *(core.TelemetrySettings, core.RequestLogSettings, "metrics_port"),
        *("iter_stats_max_iterations", "request_stats_max_iterations", "usage_retention_days"),
    ),
}
_MEMBERS = [(member, title) for title, members in _SECTIONS.items() for member in members]
_TITLES = {
    name: title
    for member, title in _MEMBERS
    if isinstance(member, type)
    for name in inspect.get_annotations(member)
} | {member: title for member, title in _MEMBERS if isinstance(member, str)}


def section_of(setting: str) -> str:
    return _TITLES.get(setting, _LAST)


class SectionedCommand(TyperCommand):
    """Typer shows sections only in Rich's tables, which cut long flags short at 80 columns."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        titles = ("Arguments", _FIRST, *_SECTIONS, _LAST)
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in titles}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                own = "Arguments" if parameter.param_type_name == "argument" else _FIRST
                sections[getattr(parameter, "rich_help_panel", None) or own].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
