"""`octavo status`."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import grpc
import typer
from google.protobuf.message import Message
from rich.table import Table

from octavo.cli.flags import JsonFlag, ServerFlag
from octavo.cli.watch import absence, draft_cells, encoder_cells, watch
from octavo.client.request import DEFAULT_SERVER
from octavo.client.sync_client import Client
from octavo.io.terminal import PlainConsole, echo
from octavo_api.errors import OctavoError
from octavo_api.settings.core import SettingsError


def status(
    server: ServerFlag = None,
    as_json: JsonFlag = False,
    is_watched: Annotated[
        bool, typer.Option("--watch", help="Show rates and caches too, each second.")
    ] = False,
) -> None:
    """Show a running server's model, load and workers."""
    if is_watched and as_json:
        raise SettingsError("give --watch or --json, not both")
    with Client(server or DEFAULT_SERVER) as client:
        if is_watched:
            watch(client)
        state = client.status()
        try:
            info = client.model_info()
        except OctavoError as error:
            if error.code != grpc.StatusCode.UNAVAILABLE:
                raise
            info = None
    if as_json:
        echo(json.dumps({"model": plain(info), **plain(state)}, indent=2))
        return
    if info:
        echo(f"{info.model} ({info.architecture}, {info.dtype}, context {info.max_model_len})")
        if num_tokens := info.model_config.encoder.max_tokens:
            echo(f"Encoder: up to {num_tokens} tokens")
        if method := info.speculation.method:
            echo(f"Speculation: {method}, up to {info.speculation.max_draft_tokens} drafts a step")
    else:
        echo("No worker is ready.")
    echo(f"Open requests: {state.num_open_requests}")
    table = Table("Worker", "Device", "Running", "Waiting", "Free blocks", "Preemptions", box=None)
    for worker in state.workers:
        blocks = f"{worker.num_free_blocks}/{worker.num_blocks}"
        load = (worker.num_running, worker.num_waiting, blocks, worker.num_preemptions)
        cells = (worker.device_name, *load) if worker.is_live else (absence(worker),)
        table.add_row(worker.address, *map(str, cells))
    # In a narrower console, rich would cut an address short.
    PlainConsole(width=1000).print(table)
    for worker in state.workers:
        if worker.num_draft_tokens:
            proposed, accepted, share, per_step = draft_cells(worker)
            counts = f"{accepted} of {proposed} drafts accepted ({share})"
            echo(f"Worker {worker.address}: {counts}, {per_step} tokens a step")
        if worker.num_encoder_tokens or worker.HasField("cross_kv_cache"):
            encoded, used, hit_rate = encoder_cells(worker)
            pool = f"; {used} cross-attention blocks in use, hit rate {hit_rate}"
            echo(f"Worker {worker.address}: {encoded} tokens encoded{pool * (used != '-')}")
        if worker.problem or worker.is_draining:
            echo(f"Worker {worker.address}: {worker.problem or 'it is draining'}")
    for peer in state.peers:
        work = f"{peer.num_workers} workers, {peer.num_relayed} requests passed to it"
        echo(f"Scheduler {peer.address}: {peer.problem or work}")


def plain(value: Any, has_unset: bool = True) -> Any:
    """Like protobuf's JSON mapping, except that 64-bit counts stay numbers and bytes are hex."""
    if isinstance(value, Message):
        return {
            field.name: _plain_field(field.enum_type, getattr(value, field.name), has_unset)
            for field in value.DESCRIPTOR.fields
            if has_unset or not field.has_presence or value.HasField(field.name)
        }
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, Mapping):
        return {key: plain(item, has_unset) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    return [plain(item, has_unset) for item in value]


def _plain_field(enum: Any, value: Any, has_unset: bool) -> Any:
    """An enum is given by its name, or by its number if it is newer than this client."""
    if enum and isinstance(value, int) and value in enum.values_by_number:
        return enum.values_by_number[value].name
    return plain(value, has_unset)
