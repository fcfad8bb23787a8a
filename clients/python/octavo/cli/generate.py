"""`octavo generate`, which answers one prompt."""

from contextlib import ExitStack
from typing import Annotated, Any

import typer

from octavo.cli.connect import connect
from octavo.cli.flags import ServerFlag, with_settings
from octavo.client.model_kind import ModelKind
from octavo.io.terminal import echo
from octavo_api.settings.core import SettingsError, WorkerSettings

_DEFAULT_MAX_TOKENS = 256


@with_settings(WorkerSettings, starts_server=lambda arguments: bool(arguments["model"]))
def generate(
    prompt: Annotated[str, typer.Argument(help="What to ask, or with --raw to continue.")],
    model: Annotated[str | None, typer.Option(help="Start this model for the one request.")] = None,
    server: ServerFlag = None,
    adapter: Annotated[
        str | None, typer.Option(help="A registered adapter; with --model, a folder or hub id.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help=f"Default: {_DEFAULT_MAX_TOKENS}, or what the context holds.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much probability.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="A stop string; repeatable.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, without the chat template.")
    ] = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Stream the answer to one prompt."""
    with ExitStack() as stack:
        client, adapter = connect(stack, model, server, adapter, settings)
        info = client.model_info(adapter=adapter)
        has_encoder, encoder = info.model_config.HasField("encoder"), info.model_config.encoder
        if (kind := ModelKind.of(info)) is not ModelKind.TEXT:
            raise SettingsError(f"{info.model} {kind.value}")
        is_chat = info.has_chat_template and not raw
        request = [{"role": "user", "content": prompt}] if is_chat else prompt
        if max_tokens is None:
            # If the model has an encoder, the prompt goes there and takes none of the context.
            taken = (
                encoder.decoder_start_ids
                if has_encoder
                else client.tokenize(request, adapter=adapter)
            )
            room = info.max_model_len - len(taken)
            max_tokens = max(min(_DEFAULT_MAX_TOKENS, room), 1)
        for piece in client.stream(
            request,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop or (),
            adapter=adapter,
        ):
            echo(piece.text, end="")
        echo()
