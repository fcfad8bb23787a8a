"""Gives commands a flag for each setting."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from octavo.cli.help import section_of
from octavo_api.settings.core import SettingsError, gather, value_type
from octavo_api.settings.sizes import parse_size

Command = Callable[..., None]

ServerFlag = Annotated[
    str | None,
    typer.Option(
        envvar="OCTAVO_SERVER",
        metavar="HOST:PORT",
        help="A running scheduler, or several with commas between.",
    ),
]
ServerOrUrlFlag = Annotated[
    str | None,
    typer.Option(
        envvar="OCTAVO_SERVER",
        metavar="HOST:PORT|URL",
        help="A running scheduler, or several with commas between, or a gateway's http(s) URL.",
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_ConfigFlag = Annotated[
    Path | None, typer.Option(envvar="OCTAVO_CONFIG", help="A TOML file of settings.")
]


def is_url(server: str) -> bool:
    return server.strip().lower().startswith(("http://", "https://"))


def with_settings(
    *groups: Any, starts_server: Callable[[dict[str, Any]], bool] = lambda arguments: True
) -> Callable[[Command], Command]:
    """Replaces a command's `settings` parameter with the groups' flags and `--config`.

    The flags are refused where the command's other arguments leave them with no effect.
    """
    fields = [field for group in groups for field in dataclasses.fields(group)]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(*, config: Path | None, **arguments: Any) -> None:
            flags = {field.name: arguments.pop(field.name) for field in fields}
            given = {name: value for name, value in flags.items() if value not in (None, [])}
            if given and not starts_server(arguments):
                flag = "--" + next(iter(given)).replace("_", "-")
                raise SettingsError(f"{flag} has no effect on a server that is already running")
            values = gather(given, os.environ, config)
            command(settings={n: v for n, v in values.items() if n in flags}, **arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
        parameters = [*own, *map(_flag, fields), _keyword("config", _ConfigFlag)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _flag(field: dataclasses.Field[Any]) -> inspect.Parameter:
    kind: Any = list[str] if value_type(field.name) is list else value_type(field.name)
    default = ", ".join(field.default) if isinstance(field.default, tuple) else field.default
    help = field.metadata["help"] + ("" if default in (None, "") else f" Default: {default}.")
    as_size: Any = {"parser": _whole_number, "metavar": "INTEGER"} if kind is int else {}
    section = section_of(field.name)
    option = typer.Option(help=help, show_default=False, rich_help_panel=section, **as_size)
    # None tells an absent flag from one that repeats the default to override a file.
    return _keyword(field.name, Annotated[kind | None, option])


def _whole_number(text: str) -> int:
    try:
        return int(text) if (size := parse_size(text)) is None else size
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not an integer, or a size like 32k or 4GiB"
        ) from None


def _keyword(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
