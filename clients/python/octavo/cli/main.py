"""The entry point."""

import gc
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from octavo.batch.rows import BatchError
from octavo.bench.workloads import BenchError
from octavo.cli import adapter, batch, chat, events, generate, status, usage
from octavo.cli.help import SectionedCommand
from octavo.installation import HAS_SERVER, HOW_TO_GET_SERVER
from octavo.io.terminal import echo
from octavo.launcher import LaunchError
from octavo_api.errors import OctavoError
from octavo_api.settings.core import SettingsError

app = typer.Typer(
    help="Serve language models over gRPC and HTTP.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Rich's tables cut the names of long flags short on an 80-column terminal.
    rich_markup_mode=None,
)


def _explain_absence(context: typer.Context) -> None:
    """Needs the whole of Octavo, and not only its client."""
    raise LaunchError(f"`octavo {context.info_name}` cannot run here: {HOW_TO_GET_SERVER}")


if HAS_SERVER:
    from octavo.cli import bench, services
    from octavo.cli.vllm import command as vllm

    for command in (services.serve, services.scheduler, services.worker, services.gateway):
        app.command(cls=vllm.ServiceCommand)(command)
    app.command(cls=SectionedCommand)(bench.bench)
    app.add_typer(vllm.app, name="vllm")
else:
    _ANY_ARGUMENTS = {"allow_extra_args": True, "ignore_unknown_options": True}
    for name in ("serve", "scheduler", "worker", "gateway", "bench", "vllm"):
        app.command(name, context_settings=_ANY_ARGUMENTS)(_explain_absence)
for command in (
    generate.generate,
    chat.chat,
    batch.batch,
    status.status,
    usage.usage,
    events.events,
):
    app.command(cls=SectionedCommand)(command)
app.add_typer(adapter.app, name="adapter")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        distribution = "octavo" if HAS_SERVER else "octavo-client"
        echo(f"{distribution} {version(distribution)}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Without this, the interpreter would scan every imported module for garbage several times as it
    # exits.
    gc.freeze()
    # SystemExit unwinds the `with` blocks that stop child processes.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except (BatchError, BenchError, LaunchError, OctavoError, SettingsError) as error:
        echo(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except ModuleNotFoundError as error:
        if HAS_SERVER:
            raise
        sys.exit(f"error: octavo-client needs one more package for this: pip install {error.name}")
