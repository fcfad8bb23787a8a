"""`octavo adapter`, which adds, lists and removes a running server's LoRA adapters."""

import json
from typing import Annotated

import typer
from rich.table import Table

from octavo.cli.flags import JsonFlag, ServerFlag
from octavo.cli.proto_json import to_json_value
from octavo.client.request import DEFAULT_SERVER
from octavo.client.sync_client import Client
from octavo.io.terminal import PlainConsole, echo
from octavo_api.v1 import adapter_pb2

app = typer.Typer(
    help="Manage a running server's LoRA adapters.", no_args_is_help=True, rich_markup_mode=None
)

NameArgument = Annotated[str, typer.Argument(help="The adapter's name, or a numeric task id.")]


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
    server: ServerFlag = None,
) -> None:
    """Upload an adapter. If the name is in use, new requests switch to these weights.

    Unless owners are given, here or in the folder's owners.toml, a name keeps those that it has,
    and a new name is public.
    """
    with Client(server or DEFAULT_SERVER) as client:
        adapter = client.add_adapter(name, source, tenants=tenants or (), public=public)
    audience = f"only for {_owners(adapter)}" if adapter.tenants else "public"
    details = f"rank {adapter.max_rank}, {_size(adapter)}, {audience}, digest {adapter.digest[:12]}"
    echo(f"Added {name}: {details}")


@app.command("list")
def list_(server: ServerFlag = None, as_json: JsonFlag = False) -> None:
    """List the adapters, and where each is cached."""
    with Client(server or DEFAULT_SERVER) as client:
        adapters = client.list_adapters()
    if as_json:
        echo(json.dumps(to_json_value(adapters), indent=2))
        return
    table = Table("Name", "Rank", "Size", "Pages", "Digest", "Where", "Tenants", box=None)
    for a in adapters:
        sizes = (str(a.max_rank), _size(a), str(a.num_pages))
        table.add_row(a.name, *sizes, a.digest[:12], _where(a), _owners(a))
    PlainConsole(width=1000).print(table if adapters else "No adapters are registered.")


@app.command()
def remove(name: NameArgument, server: ServerFlag = None) -> None:
    """Forget an adapter. Requests that are using it finish."""
    with Client(server or DEFAULT_SERVER) as client:
        client.remove_adapter(name)
    echo(f"Removed {name}")


def _size(adapter: adapter_pb2.AdapterInfo) -> str:
    return f"{adapter.num_bytes / 2**20:.1f} MiB"


def _owners(adapter: adapter_pb2.AdapterInfo) -> str:
    # A name whose record is damaged has no digest, and nobody may use it.
    return ", ".join(adapter.tenants) or ("(public)" if adapter.digest else "(unknown)")


def _where(adapter: adapter_pb2.AdapterInfo) -> str:
    if adapter.problem:
        return f"cannot be served: {adapter.problem}"
    if any(worker.is_on_device for worker in adapter.residency):
        return "device"
    return "host" if any(worker.is_on_host for worker in adapter.residency) else "store"
