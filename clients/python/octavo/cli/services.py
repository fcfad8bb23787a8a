"""The commands that run services."""

import logging
import os
import sys
from typing import Annotated, Any, NoReturn

import typer

from octavo.cli.flags import ServerFlag, with_settings
from octavo.client.request import DEFAULT_SERVER
from octavo.launcher import LaunchError, LocalServer
from octavo_api.errors import OctavoError
from octavo_api.runtime import process
from octavo_api.runtime.logs import announce, start_logging
from octavo_api.settings.access import KeySettings, MutualTlsSettings, ServiceAccessSettings
from octavo_api.settings.core import (
    DEFAULT_PORT,
    GatewaySettings,
    HostSettings,
    LaunchSettings,
    ListenSettings,
    RequestLogSettings,
    SchedulerSettings,
    SettingsError,
    TelemetrySettings,
    WorkerSettings,
    select,
)
from octavo_api.settings.fleet import FleetSettings, MemberSettings, RedisSettings, RoutingSettings

ModelArgument = Annotated[str, typer.Argument(help="A Hugging Face id or a folder.")]
_GRPC_ACCESS = (ServiceAccessSettings, MutualTlsSettings)

logger = logging.getLogger(__name__)


@with_settings(
    ListenSettings,
    LaunchSettings,
    WorkerSettings,
    SchedulerSettings,
    RoutingSettings,
    GatewaySettings,
    RequestLogSettings,
    KeySettings,
    *_GRPC_ACCESS,
)
def serve(model: ModelArgument, *, settings: dict[str, Any]) -> None:
    """Start a scheduler, its workers and the HTTP gateway on this machine."""
    log_format = select(TelemetrySettings, settings).log_format
    start_logging("launcher", log_format)
    try:
        _serve(model, {"port": DEFAULT_PORT, "gateway": True} | _durable(settings))
    except (LaunchError, OctavoError, SettingsError) as error:
        if log_format != "json":
            raise
        logger.error("error: %s", error)
        raise typer.Exit(1) from None


def _serve(model: str, settings: dict[str, Any]) -> None:
    with LocalServer(model, **settings) as server:
        if server.url:
            announce(f"The OpenAI API is at {server.url}/v1")
            announce(f"The console is at {server.url}/")
        announce(f"Serving {model} on {server.address}. Press Ctrl-C to stop.")
        try:
            server.watch()
        # The command's handler turns SIGTERM into SystemExit.
        except SystemExit:
            server.drain()
            raise


@with_settings(
    ListenSettings, FleetSettings, SchedulerSettings, RequestLogSettings, KeySettings, *_GRPC_ACCESS
)
def scheduler(*, settings: dict[str, Any]) -> None:
    """Start a scheduler, which leases workers and serves their model."""
    _become("scheduler_service", _durable(settings))


@with_settings(ListenSettings, WorkerSettings, MemberSettings, TelemetrySettings, *_GRPC_ACCESS)
def worker(model: ModelArgument, *, settings: dict[str, Any]) -> None:
    """Start a worker, which loads a model and waits for a scheduler."""
    _become("gpu_worker", {**settings, "model": model})


@with_settings(
    HostSettings,
    GatewaySettings,
    RedisSettings,
    RequestLogSettings,
    KeySettings,
    ServiceAccessSettings,
)
def gateway(server: ServerFlag = None, *, settings: dict[str, Any]) -> None:
    """Start a gateway, which serves OpenAI's and Anthropic's HTTP APIs for a scheduler."""
    _become("octavo.gateway", {**settings, "server": server or DEFAULT_SERVER})


def _durable(settings: dict[str, Any]) -> dict[str, Any]:
    """Adds the default state folder, without which adapters would be lost when a scheduler ends."""
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return {"state_home": os.path.join(home, "octavo"), **settings}


def _become(package: str, values: dict[str, Any]) -> NoReturn:
    """Replaces this process with the service."""
    environment = os.environ | process.environment(values, is_supervised=False)
    os.execve(sys.executable, process.command(package), environment)
