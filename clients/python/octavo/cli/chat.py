"""`octavo chat`, a conversation with a model in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from importlib import import_module
from typing import Annotated, Any

import typer

from octavo.cli.connect import connect
from octavo.cli.flags import ServerFlag, with_settings
from octavo.client.request import Options
from octavo.client.sync_client import Client
from octavo.io.terminal import echo
from octavo_api.errors import OctavoError
from octavo_api.settings.core import SettingsError, WorkerSettings

_HELP = "/new starts again, and /quit or Ctrl-D leaves. End a line with \\ to add another."
# Without --max-tokens, old turns are dropped to leave this share of the context for the answer.
_ANSWER_SHARE = 0.25

Messages = list[dict[str, str]]


@with_settings(WorkerSettings, starts_server=lambda arguments: bool(arguments["model"]))
def chat(
    model: Annotated[str | None, typer.Option(help="Start this model for the chat.")] = None,
    server: ServerFlag = None,
    adapter: Annotated[
        str | None, typer.Option(help="A registered adapter; with --model, a folder or hub id.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Of each answer. Default: what the context holds.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.7,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Talk with a model in the terminal. Ctrl-C stops an answer."""
    with ExitStack() as stack:
        client, adapter = connect(stack, model, server, adapter, settings)
        info = client.model_info(adapter=adapter)
        if not info.has_chat_template:
            raise SettingsError(f"{info.model} has no chat template; use `octavo generate`")
        options = Options(
            max_tokens=max_tokens, temperature=temperature, seed=seed, adapter=adapter
        )
        room = info.max_model_len - (max_tokens or int(_ANSWER_SHARE * info.max_model_len))
        opening = [{"role": "system", "content": system}] if system else []
        turns: Messages = []
        echo(f"{info.model}. {_HELP}", file=sys.stderr)
        for text in _questions():
            if text.strip() == "/new":
                turns = []
                continue
            try:
                asked = [*turns, {"role": "user", "content": text}]
                asked = _fit(client, adapter, opening, asked, room)
                turns = [*asked, _answer(client, opening + asked, options)]
            except OctavoError as error:
                if not sys.stdin.isatty():
                    raise
                echo(f"error: {error}", file=sys.stderr)


def _questions() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        # Importing it gives input() editing and history.
        with suppress(ImportError):
            import_module("readline")
    with suppress(EOFError):
        while (text := input("> " * is_typed).lstrip("\ufeff")).strip() != "/quit":
            while text.endswith("\\"):
                text = text[:-1]
                with suppress(EOFError):
                    text += "\n" + input("  " * is_typed)
            if text.strip():
                yield text


def _fit(
    client: Client, adapter: str | None, opening: Messages, turns: Messages, room: int
) -> Messages:
    """Drops the oldest turns until the chat has at most `room` tokens."""
    kept = turns
    while len(kept) > 1 and len(client.tokenize(opening + kept, adapter=adapter)) > room:
        kept = kept[2:]
    if len(kept) < len(turns):
        echo("(The oldest turns no longer fit the context, and are dropped.)", file=sys.stderr)
    return kept


def _answer(client: Client, messages: Messages, options: Options) -> dict[str, str]:
    text = ""
    with suppress(KeyboardInterrupt), closing(client.stream(messages, **options)) as pieces:
        for piece in pieces:
            text += piece.text
            echo(piece.text, end="")
    echo()
    return {"role": "assistant", "content": text}
