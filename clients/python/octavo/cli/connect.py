"""Connects the commands that take --model or --server."""

from contextlib import ExitStack
from typing import Any

from octavo.client.request import DEFAULT_SERVER
from octavo.client.sync_client import Client
from octavo.launcher import LocalServer
from octavo_api.settings.core import SettingsError


def connect(
    stack: ExitStack,
    model: str | None,
    server: str | None,
    adapter: str | None,
    settings: dict[str, Any],
) -> tuple[Client, str | None]:
    """Returns a client, and the adapter's name on its server.

    With `model`, this starts a server and registers the adapter from its folder or hub id.
    """
    if model and server:
        raise SettingsError("give --model or --server (or OCTAVO_SERVER), not both")
    credentials = None
    if model:
        local = stack.enter_context(LocalServer(model, **settings))
        server, credentials = local.socket, local.credentials
    client = stack.enter_context(Client(server or DEFAULT_SERVER, credentials=credentials))
    if model and adapter:
        adapter = client.add_adapter("adapter", adapter).name
    return client, adapter
