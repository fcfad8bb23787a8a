"""`octavo bench`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from octavo.bench.report import Report, print_table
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
    chosen = [WORKLOADS[name] for name in dict.fromkeys(workloads)]
    reports: list[Report] = []
    try:
        reports.extend(run_suite(chosen, model, server, runs, settings))
    finally:
        # An interrupted or failed suite still gives the figures that it has.
        reports.sort(key=lambda report: workloads.index(report.workload))
        if not as_json:
            print_table(reports)
        elif reports:
            print(json.dumps([asdict(report) for report in reports], indent=2))
