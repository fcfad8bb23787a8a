"""The `octavo batch` command, which answers a file of requests."""

import asyncio
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import MofNCompleteColumn, Progress

from octavo.batch.results import open_results
from octavo.batch.rows import BatchError, Row, read_rows
from octavo.cli.flags import with_settings
from octavo.io.terminal import PlainConsole
from octavo.launcher import LocalServer
from octavo_api.settings.core import (
    DEFAULT_HTTP_PORT,
    SchedulerSettings,
    SettingsError,
    WorkerSettings,
)

_DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_HTTP_PORT}"


@with_settings(WorkerSettings, SchedulerSettings, starts_server=lambda given: bool(given["model"]))
def batch(
    file: Annotated[Path, typer.Argument(help="JSONL requests, in OpenAI's batch format.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The results. If it exists, the batch resumes.")
    ],
    url: Annotated[
        str | None,
        typer.Option(envvar="OCTAVO_URL", help=f"A running gateway. Default: {_DEFAULT_URL}."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="Start this model for the batch.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=65536, help="Rows at a time.")] = 512,
    *,
    settings: dict[str, Any],
) -> None:
    """Answer a file of requests. The exit status is 2 if any row failed."""
    # aiohttp would slow the start of every other command.
    from octavo.batch.sender import Sender
    from octavo.openai_api.session import root_url

    if model and url:
        raise SettingsError("give --model or --url (or OCTAVO_URL), not both")
    url, rows = root_url(url or _DEFAULT_URL), read_rows(file)
    if output.exists() and output.samefile(file):
        raise BatchError("--output is the input file")
    console = PlainConsole(stderr=True, soft_wrap=True)
    with ExitStack() as stack:
        results = stack.enter_context(open_results(output, rows))
        left = [row for row in rows if row.id not in results.done_ids]
        if model and not all(row.problem for row in left):
            url = str(stack.enter_context(LocalServer(model, gateway=True, **settings)).url)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        progress = stack.enter_context(Progress(*columns, console=console))
        task = progress.add_task("Rows", total=len(rows), completed=len(rows) - len(left))

        def on_done(row: Row, problem: str) -> None:
            if problem:
                console.print(f"{file}, line {row.line}: {' '.join(problem.split())}")
            progress.advance(task)

        sender = Sender(url, results, on_done)
        asyncio.run(sender.run(left, concurrency))
    ignored = dict.fromkeys(key for row in left for key in row.ignored_keys)
    ignored |= dict.fromkeys(f"body.{name}" for name in sender.ignored_fields)
    if ignored:
        console.print(f"Ignored, since they change no answer: {', '.join(ignored)}")
    num_failed, num_earlier = results.num_failed, len(rows) - len(left)
    earlier = f" ({num_earlier} earlier)" if num_earlier else ""
    console.print(f"{len(rows) - num_failed} answered{earlier} and {num_failed} failed: {output}")
    raise typer.Exit(2 if num_failed else 0)
