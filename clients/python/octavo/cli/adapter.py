"""`octavo adapter`, which manages a running server's LoRA adapters and their versions."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from octavo.cli.flags import JsonFlag, ServerOrUrlFlag, is_url
from octavo.client.request import DEFAULT_SERVER
from octavo.client.sync_client import Client
from octavo.io.proto_json import to_json_value
from octavo.io.terminal import PlainConsole, echo
from octavo_api.v1 import adapter_pb2

if TYPE_CHECKING:
    from octavo.client.http_adapters import HttpAdapterClient

_DIGEST_CHARS = 12

app = typer.Typer(
    help="Manage a running server's LoRA adapters.", no_args_is_help=True, rich_markup_mode=None
)

NameArgument = Annotated[str, typer.Argument(help="The adapter's name, or a numeric task id.")]
ToFlag = Annotated[
    str | None, typer.Option(metavar="DIGEST", help="A version's digest, or the start of it.")
]


@app.command()
def add(
    name: NameArgument,
    source: Annotated[
        str, typer.Argument(help="A PEFT or TensorRT-LLM folder on this machine, or a hub id.")
    ],
    tenants: Annotated[
        list[str] | None,
        typer.Option(
            "--tenant", help="A tenant that may use it, in place of its owners. Repeat for more."
        ),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Let every tenant use it.")] = False,
    canary: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            help="Keep the current version, and give this one that share of the conversations.",
        ),
    ] = None,
    server: ServerOrUrlFlag = None,
) -> None:
    """Upload an adapter. If the name is in use, new requests switch to these weights.

    Unless owners are given, here or in the folder's owners.toml, a name keeps those that it has,
    and a new name is public.
    """
    with _connect(server) as client:
        adapter = client.add_adapter(
            name, source, tenants or (), public=public, canary_percent=canary
        )
    if canary is not None:
        echo(f"Added a canary. {_traffic(adapter)}")
        return
    audience = f"only for {_owners(adapter)}" if adapter.tenants else "public"
    size, digest = _size(adapter.num_bytes), adapter.digest[:_DIGEST_CHARS]
    echo(f"Added {name}: rank {adapter.max_rank}, {size}, {audience}, digest {digest}")


@app.command("list")
def list_(server: ServerOrUrlFlag = None, as_json: JsonFlag = False) -> None:
    """List the adapters, and where each is cached."""
    with _connect(server) as client:
        adapters = client.list_adapters()
    if as_json:
        echo(json.dumps(to_json_value(adapters), indent=2))
        return
    table = Table("Name", "Rank", "Size", "Pages", "Digest", "Where", "Tenants", box=None)
    if any(a.canary_digest for a in adapters):
        table.add_column("Canary")
    for a in adapters:
        sizes = (str(a.max_rank), _size(a.num_bytes), str(a.num_pages))
        where = f"cannot be served: {a.problem}" if a.problem else _where(a.residency)
        canary = [_share(a.canary_digest, a.canary_percent)] if a.canary_digest else []
        table.add_row(a.name, *sizes, a.digest[:_DIGEST_CHARS], where, _owners(a), *canary)
    PlainConsole(width=1000).print(table if adapters else "No adapters are registered.")


@app.command()
def history(name: NameArgument, server: ServerOrUrlFlag = None, as_json: JsonFlag = False) -> None:
    """List an adapter's versions, newest first. Any of them answers as NAME@DIGEST."""
    with _connect(server) as client:
        adapter = client.get_adapter(name)
    if as_json:
        echo(json.dumps(to_json_value(adapter.versions), indent=2))
        return
    roles = {adapter.canary_digest: "canary", adapter.digest: "current"}
    table = Table("Digest", "Traffic", "Added", "By", "Size", "Where", "Tenants", box=None)
    for v in adapter.versions:
        added = f"{datetime.fromtimestamp(v.added_time):%Y-%m-%d %H:%M:%S}" if v.added_time else ""
        table.add_row(
            v.digest[:_DIGEST_CHARS],
            f"{roles[v.digest]}, {v.percent:g}%" if v.digest in roles else "",
            *(added, v.added_by, _size(v.num_bytes), _where(v.residency)),
            ", ".join(v.tenants) or "(public)",
        )
    PlainConsole(width=1000).print(table if adapter.versions else adapter.problem)


@app.command()
def rollback(name: NameArgument, to: ToFlag = None, server: ServerOrUrlFlag = None) -> None:
    """End an adapter's split, or else go one version further back. Its owners stay."""
    with _connect(server) as client:
        echo(_traffic(client.rollback_adapter(name, to=to)))


@app.command()
def split(
    name: NameArgument,
    percent: Annotated[float, typer.Argument(help="The share of conversations, from 0 to 100.")],
    to: ToFlag = None,
    server: ServerOrUrlFlag = None,
) -> None:
    """Set the share of an adapter's canary, or make the version --to its canary."""
    with _connect(server) as client:
        echo(_traffic(client.split_adapter(name, percent, to=to)))


@app.command()
def promote(name: NameArgument, server: ServerOrUrlFlag = None) -> None:
    """Make an adapter's canary its current version."""
    with _connect(server) as client:
        echo(_traffic(client.promote_adapter(name)))


@app.command()
def remove(name: NameArgument, server: ServerOrUrlFlag = None) -> None:
    """Forget an adapter and its history. Requests that are using it finish."""
    with _connect(server) as client:
        client.remove_adapter(name)
    echo(f"Removed {name}")


def _connect(server: str | None) -> AbstractContextManager["Client | HttpAdapterClient"]:
    if server and is_url(server):
        # Importing aiohttp at the top would slow the start of every command.
        from octavo.client.http_adapters import HttpAdapterClient

        return nullcontext(HttpAdapterClient(server.strip()))
    return Client(server or DEFAULT_SERVER)


def _traffic(adapter: adapter_pb2.AdapterInfo) -> str:
    if not adapter.canary_digest:
        return f"{adapter.name} now serves {adapter.digest[:_DIGEST_CHARS]}"
    current = _share(adapter.digest, 100 - adapter.canary_percent)
    canary = _share(adapter.canary_digest, adapter.canary_percent)
    return f"{adapter.name} now serves {current} and its canary {canary}"


def _share(digest: str, percent: float) -> str:
    return f"{digest[:_DIGEST_CHARS]} ({percent:g}%)"


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**20:.1f} MiB"


def _owners(adapter: adapter_pb2.AdapterInfo) -> str:
    # A name whose record is damaged has no digest, and nobody may use it.
    return ", ".join(adapter.tenants) or ("(public)" if adapter.digest else "(unknown)")


def _where(residency: Sequence[adapter_pb2.AdapterResidency]) -> str:
    if any(worker.is_on_device for worker in residency):
        return "device"
    return "host" if any(worker.is_on_host for worker in residency) else "store"
