"""`octavo usage`, which reports requests and tokens by tenant, adapter and time."""

import json
from typing import Annotated, Any

import typer
from rich.table import Column, Table

from octavo.cli.flags import JsonFlag, ServerOrUrlFlag, is_url
from octavo.client.request import DEFAULT_SERVER
from octavo.client.sync_client import Client
from octavo.io.terminal import PlainConsole, echo
from octavo_api.settings.core import SettingsError
from octavo_api.wire.usage import COUNTS, columns_of, csv_report, json_report, usage_query

_UNNAMED = {"tenant": "(none)", "adapter": "(base model)"}


def usage(
    start: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Such as 2027-01 or 2027-01-31T09:00. The zone is UTC."),
    ] = None,
    end: Annotated[
        str | None, typer.Option(metavar="TIME", help="The first time that is left out.")
    ] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant.")] = None,
    adapter: Annotated[
        str | None, typer.Option(help='Only this adapter, or with "" only the base model.')
    ] = None,
    group_by: Annotated[
        str, typer.Option(help="Any of tenant and adapter, and one of hour, day or month.")
    ] = "tenant,adapter",
    server: ServerOrUrlFlag = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Report requests and tokens by tenant and adapter, summed over all schedulers."""
    if as_csv and as_json:
        raise SettingsError("give --csv or --json, not both")
    given = {"start": start, "end": end, "tenant": tenant, "adapter": adapter, "group_by": group_by}
    arguments = {name: value for name, value in given.items() if value is not None}
    columns = columns_of(usage_query(**arguments))
    report = _fetch(server or DEFAULT_SERVER, arguments)
    if as_json:
        echo(json.dumps(report, indent=2))
    elif as_csv:
        echo(csv_report(columns, report["data"]), end="")
    else:
        table = _table(columns, report) if report["data"] else "No usage is recorded."
        PlainConsole(width=1000).print(table)


def _fetch(server: str, arguments: dict[str, str]) -> Any:
    if is_url(server):
        # Importing aiohttp at the top would slow the start of every command.
        from octavo.client.transport.http import request_json
        from octavo.openai_api.session import root_url

        return request_json("GET", f"{root_url(server.strip())}/v1/usage", params=arguments)
    with Client(server) as client:
        return json_report(client.usage(**arguments))


def _table(columns: list[str], report: dict[str, Any]) -> Table:
    groups = [name for name in columns if name not in COUNTS]
    table = Table(
        *(name.capitalize() for name in groups),
        *(Column(name.replace("_", " ").capitalize(), justify="right") for name in COUNTS),
        box=None,
    )
    for item in report["data"]:
        names = (item[name] or _UNNAMED[name] for name in groups)
        table.add_row(*names, *(f"{item[name]:,}" for name in COUNTS))
    if len(report["data"]) > 1:
        totals = (f"{report['total'][name]:,}" for name in COUNTS)
        table.add_row("Total", *[""] * (len(groups) - 1), *totals, style="bold")
    return table
