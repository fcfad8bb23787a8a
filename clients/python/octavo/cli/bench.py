"""`octavo bench`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from octavo.bench.report import print_table
from octavo.bench.suite import run_suite
from octavo.bench.workloads import WORKLOADS
from octavo.cli.flags import JsonFlag, ServerFlag, with_settings
from octavo_api.settings import SchedulerSettings, SettingsError, WorkerSettings


@with_settings(
    WorkerSettings, SchedulerSettings, starts_server=lambda arguments: not arguments["server"]
)
def bench(
    workloads: Annotated[list[str], typer.Argument(help=f"Any of: {', '.join(WORKLOADS)}.")],
    model: Annotated[
        str | None, typer.Option(help="Run on this model, not each workload's own.")
    ] = None,
    server: ServerFlag = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs; the best is reported.")] = 2,
    as_json: JsonFlag = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Time workloads through the real services."""
    for name in workloads:
        if name not in WORKLOADS:
            raise SettingsError(f"{name!r} is not a workload; choose from {', '.join(WORKLOADS)}")
    if model and server:
        raise SettingsError("give --model or --server (or OCTAVO_SERVER), not both")
    reports = run_suite([WORKLOADS[name] for name in workloads], model, server, runs, settings)
    if as_json:
        print(json.dumps([asdict(report) for report in reports], indent=2))
    else:
        print_table(reports)
