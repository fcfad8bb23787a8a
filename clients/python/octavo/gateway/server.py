"""The gateway process."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from octavo.gateway.application import Gateway
from octavo.gateway.backend.defaults import RequestDefaults
from octavo.gateway.backend.response_store import open_response_store
from octavo.gateway.backend.scheduler_client import SchedulerClient
from octavo.gateway.http.origins import OriginPolicy
from octavo.openai_api.session import allow_more_files
from octavo_api.auth import tls
from octavo_api.auth.authenticator import Authenticator
from octavo_api.http.hosts import HostPolicy
from octavo_api.http.listener import HttpListener
from octavo_api.rpc.channels import Credentials
from octavo_api.runtime.process import announce_ready, drain_on_sigterm
from octavo_api.settings.access import KeySettings
from octavo_api.settings.core import (
    DEFAULT_HTTP_PORT,
    GatewaySettings,
    HostSettings,
    RequestLogSettings,
    select,
)
from octavo_api.settings.fleet import RedisSettings

logger = logging.getLogger(__name__)


async def serve(values: Mapping[str, Any]) -> None:
    settings = select(GatewaySettings, values)
    host = settings.http_host or select(HostSettings, values).host
    # This refuses bad defaults now, and not once the model has loaded.
    RequestDefaults.of(settings)
    allow_more_files()
    authenticator = Authenticator({**values, "host": host})
    authenticator.check_http_host(host)
    authenticator.warn_if_exposed(host)
    scheduler = SchedulerClient(values["server"], settings, Credentials.of_service(values))
    hosts = HostPolicy(host, select(KeySettings, values).allowed_host)
    origins = OriginPolicy(settings, hosts, authenticator.has_keys)
    logs_requests = select(RequestLogSettings, values).log_requests
    responses = open_response_store(settings, select(RedisSettings, values))
    gateway = Gateway(scheduler, responses, settings, authenticator, origins, logs_requests)
    listener = HttpListener(gateway.app, settings.http_stall_seconds)
    port = DEFAULT_HTTP_PORT if settings.http_port is None else settings.http_port
    url = await listener.start(host, port, tls.http_server(authenticator.settings), "--http-port")
    logger.info("listening on %s", url)

    drain_on_sigterm(partial(gateway.drain, select(HostSettings, values).drain_seconds))

    async def report_ready() -> None:
        await scheduler.was_connected.wait()
        announce_ready(url)

    try:
        await asyncio.gather(scheduler.run(), authenticator.follow_keys(), report_ready())
    finally:
        await listener.close()
