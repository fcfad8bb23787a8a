"""Starts the server for the benchmarks that compare speculative decoding with plain decoding."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Unpack

from octavo.bench.shapes import STANDARD_SHAPE
from octavo.bench.suite import device_name, serving
from octavo.bench.workloads import BenchError
from octavo.client.completion import Completion
from octavo.client.request import Options, Prompt
from octavo.client.sync_client import Client


@dataclass(frozen=True)
class DraftingServer:
    client: Client
    model: str
    device: str
    method: str

    def generate(self, prompt: Prompt, drafts: bool, **options: Unpack[Options]) -> Completion:
        options["max_draft_tokens"] = None if drafts else 0
        # Tenants share no cached prefixes, so no request gains from the one before.
        options["tenant"] = f"octavo-bench-{secrets.token_hex(8)}"
        return self.client.generate(prompt, **options)


def drafting_order(index: int) -> tuple[bool, bool]:
    """Say which of two requests drafts. They swap, so that a drift in speed favours neither."""
    return (True, False) if index % 2 else (False, True)


@contextmanager
def drafting_server(
    name: str, model: str | None, server: str | None, settings: dict[str, Any]
) -> Iterator[DraftingServer]:
    """Yield a server that drafts. With neither `model` nor `server`, it has the standard shape."""
    if "draft_model" in settings:
        settings = {"speculation": "draft-model"} | settings
    elif settings.get("random_weights") or not model:
        # With random weights, auto is off.
        settings = {"speculation": "suffix"} | settings
    refusal = BenchError(f"{name} needs a server that drafts, and its --speculation is off")
    if not server and settings.get("speculation") == "off":
        raise refusal
    with serving(model, server, settings, False) as (address, _), Client(address) as client:
        info = client.model_info()
        if not info.speculation.method:
            raise refusal
        device = device_name(client)
        label = f"{info.model if model or server else STANDARD_SHAPE} in {info.dtype}"
        yield DraftingServer(client, label, device, info.speculation.method)
