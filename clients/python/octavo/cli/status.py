"""`octavo status`, which shows a server's state once, or every second with --watch."""

import json
import time
from typing import Annotated, NoReturn

import grpc
import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table

from octavo.cli.flags import JsonFlag, ServerFlag
from octavo.client.request import DEFAULT_SERVER
from octavo.client.sync_client import Client
from octavo.io.proto_json import to_json_value
from octavo.io.terminal import PlainConsole, echo
from octavo_api.errors import OctavoError
from octavo_api.rpc.transport import worker_name
from octavo_api.settings.core import SettingsError
from octavo_api.v1 import adapter_pb2
from octavo_api.v1.executor_pb2 import WorkerStatus

_PERIOD_SECONDS = 1.0
_MAX_ADAPTERS = 8
_STATES = {adapter_pb2.TASK_STATE_ACTIVE: "active", adapter_pb2.TASK_STATE_PAUSED: "paused"}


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
            _watch(client)
        state = client.status()
        try:
            info = client.model_info()
        except OctavoError as error:
            if error.code != grpc.StatusCode.UNAVAILABLE:
                raise
            info = None
    if as_json:
        echo(json.dumps({"model": to_json_value(info), **to_json_value(state)}, indent=2))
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
        cells = (worker.device_name, *load) if worker.is_live else (_describe_absence(worker),)
        table.add_row(worker.address, *map(str, cells))
    # In a narrower console, rich would cut an address short.
    PlainConsole(width=1000).print(table)
    for worker in state.workers:
        if worker.num_draft_tokens:
            proposed, accepted, share, per_step = _draft_cells(worker)
            counts = f"{accepted} of {proposed} drafts accepted ({share})"
            echo(f"Worker {worker.address}: {counts}, {per_step} tokens a step")
        if worker.num_encoder_tokens or worker.HasField("cross_kv_cache"):
            encoded, used, hit_rate = _encoder_cells(worker)
            pool = f"; {used} cross-attention blocks in use, hit rate {hit_rate}"
            echo(f"Worker {worker.address}: {encoded} tokens encoded{pool * (used != '-')}")
        if worker.problem or worker.is_draining:
            echo(f"Worker {worker.address}: {worker.problem or 'it is draining'}")
    for peer in state.peers:
        work = f"{peer.num_workers} workers, {peer.num_relayed} requests passed to it"
        echo(f"Scheduler {peer.address}: {peer.problem or work}")


def _watch(client: Client) -> NoReturn:
    """Redraws the view every second. Outside a terminal, each view is printed below the last."""
    console, view = PlainConsole(), _View(client)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            try:
                shown = view.render()
            except OctavoError as error:
                shown = f"Waiting: {error}"
            if console.is_terminal:
                live.update(shown, refresh=True)
            else:
                console.print(shown, "")
            time.sleep(_PERIOD_SECONDS)


class _View:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._earlier: dict[str, WorkerStatus] = {}
        self._earlier_time = 0.0

    def render(self) -> RenderableType:
        state, now = self._client.status(), time.monotonic()
        load = _table("Worker", "Device", "Running", "Waiting", "Tokens/s", "Busy", "Preempted")
        kv = _table("KV pools", "In use", "Cached", "On the host", "Hit rate")
        encoders = _table("Encoder", "Tokens", "Cross blocks in use", "Hit rate")
        drafts = _table("Drafts", "Proposed", "Accepted", "Share", "Tokens/step")
        caches = _table("Adapters", "In use", "Device", "Pages used", "Host", "Pages used", "Loads")
        for index, worker in enumerate(state.workers):
            name = worker_name(index, worker.address)
            if not worker.is_live:
                load.add_row(name, _describe_absence(worker))
                continue
            counts = map(str, (worker.num_running, worker.num_waiting))
            rates = self._rates(worker, now - self._earlier_time)
            load.add_row(name, worker.device_name, *counts, *rates, str(worker.num_preemptions))
            kv.add_row(name, *_kv_cells(worker))
            if worker.num_encoder_tokens or worker.HasField("cross_kv_cache"):
                encoders.add_row(name, *_encoder_cells(worker))
            if worker.num_draft_tokens:
                drafts.add_row(name, *_draft_cells(worker))
            if worker.HasField("adapter_cache"):
                caches.add_row(name, *_adapter_cells(worker))
        self._earlier = {worker.address: worker for worker in state.workers}
        self._earlier_time = now
        model = self._client.model_info().model if kv.row_count else "No worker is ready"
        parts: list[RenderableType] = [
            f"{model}: {state.num_open_requests} open requests",
            "",
            load,
        ]
        # Listing hundreds of adapters costs the scheduler time.
        is_any_used = any(worker.adapter_cache.num_held for worker in state.workers)
        in_use = self._in_use() if is_any_used else Table()
        tables = (table for table in (kv, encoders, drafts, caches, in_use) if table.row_count)
        return Group(*parts, *(part for table in tables for part in ("", table)))

    def _rates(self, worker: WorkerStatus, seconds: float) -> tuple[str, str]:
        earlier = self._earlier.get(worker.address)
        # A worker's counters restart whenever a scheduler leases it.
        if not earlier or earlier.num_steps > worker.num_steps:
            return "-", "-"
        num_tokens = worker.num_new_tokens - earlier.num_new_tokens
        busy_share = min((worker.busy_seconds - earlier.busy_seconds) / seconds, 1)
        return f"{num_tokens / seconds:,.0f}", f"{busy_share:.0%}"

    def _in_use(self) -> Table:
        adapters = self._client.list_adapters()
        rows = [
            (info.name, _STATES[own.state], _cache_tier(own))
            for info in adapters
            for own in info.residency
            if own.state in _STATES
        ]
        table = _table(f"In use, of {len(adapters):,}", "State", "Loaded on")
        for row in rows[:_MAX_ADAPTERS]:
            table.add_row(*row)
        if len(rows) > _MAX_ADAPTERS:
            table.add_row(f"and {len(rows) - _MAX_ADAPTERS} more")
        return table


def _cache_tier(residency: adapter_pb2.AdapterResidency) -> str:
    return "the device" if residency.is_on_device else "the host" if residency.is_on_host else "-"


def _table(*headings: str) -> Table:
    return Table(*headings, box=None, pad_edge=False)


def _describe_absence(worker: WorkerStatus) -> str:
    return f"with {worker.holder}" if worker.holder else "not connected"


def _draft_cells(worker: WorkerStatus) -> list[str]:
    """Formats the drafts proposed and accepted, the acceptance rate, and the tokens per step."""
    proposed, accepted = worker.num_draft_tokens, worker.num_accepted_draft_tokens
    # Each step of a sequence yields one token that was no draft.
    per_step = worker.num_new_tokens / max(worker.num_new_tokens - accepted, 1)
    return [f"{proposed:,}", f"{accepted:,}", f"{accepted / proposed:.0%}", f"{per_step:.2f}"]


def _encoder_cells(worker: WorkerStatus) -> list[str]:
    """Formats the tokens encoded, and the cross-attention pool's used blocks and hit rate."""
    pool, encoded = worker.cross_kv_cache, f"{worker.num_encoder_tokens:,}"
    if not pool.max_num_blocks:
        return [encoded, "-", "-"]
    used = f"{pool.used_num_blocks:,} of {pool.max_num_blocks:,}"
    return [encoded, used, f"{pool.cache_hit_rate:.0%}"]


def _kv_cells(worker: WorkerStatus) -> list[str]:
    kv = worker.kv_cache
    return [
        f"{kv.used_num_blocks:,} of {kv.max_num_blocks:,}",
        f"{worker.num_cached_blocks:,}",
        f"{kv.cached_host_blocks:,} of {kv.max_host_blocks:,}" if kv.max_host_blocks else "-",
        f"{kv.cache_hit_rate:.0%}",
    ]


def _adapter_cells(worker: WorkerStatus) -> list[str]:
    cache = worker.adapter_cache
    cells = [str(cache.num_held)]
    for tier in (cache.device, cache.host):
        cells += [str(tier.num_adapters), f"{1 - tier.num_free_pages / max(tier.num_pages, 1):.0%}"]
    return [*cells, str(cache.device.num_loads)]
