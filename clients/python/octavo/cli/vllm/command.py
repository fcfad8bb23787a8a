"""The commands that meet vLLM's flags."""

import os
import sys
from typing import Annotated, Any

import typer

from octavo.cli.help import SectionedCommand
from octavo.cli.vllm.launch_line import full_name, read_launch_line
from octavo.cli.vllm.table import KEY_FLAGS, RULES
from octavo.cli.vllm.translation import translate
from octavo.io.terminal import echo
from octavo_api.settings.core import SettingsError

app = typer.Typer(
    help="Run a command that was written for vLLM.", no_args_is_help=True, rich_markup_mode=None
)


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    options_metavar="MODEL [FLAGS]",
)
def serve(
    context: typer.Context,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the equivalent command, and do not run it.")
    ] = False,
) -> None:
    """Run a `vllm serve` line as `octavo serve`. It may hold Octavo's own flags too."""
    translation = translate(read_launch_line(context.args), os.environ)
    for note in translation.notes:
        echo(note, file=sys.stderr)
    if dry_run:
        return echo(str(translation))
    echo(f"Running: {translation}", file=sys.stderr)
    os.environ.update(translation.variables)
    context.find_root().command.main(translation.arguments(), prog_name="octavo")


class ServiceCommand(SectionedCommand):
    """A command that answers one of vLLM's flags by naming ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {flag for it in self.get_params(ctx) for flag in (*it.opts, *it.secondary_opts)}
        for word in args:
            spelt = word.partition("=")[0].partition(".")[0]
            if not spelt.startswith("-") or spelt.replace("_", "-") in own:
                continue
            name, _ = full_name(spelt)
            if rule := RULES.get(KEY_FLAGS[name][0] if name in KEY_FLAGS else name):
                raise SettingsError(
                    f"{spelt} is vLLM's flag: {rule.advice}. "
                    "`octavo vllm serve` runs a vLLM launch line as it is."
                )
        return super().parse_args(ctx, args)
