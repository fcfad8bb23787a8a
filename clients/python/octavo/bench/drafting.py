"""A server that drafts, for the benchmarks that compare drafting on with drafting off."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Unpack

from octavo.bench.suite import device_name, serving
from octavo.bench.workloads import STANDARD_NAME, BenchError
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


def turns(index: int) -> tuple[bool, bool]:
    """Whether each of a pair drafts. They swap, so that a drift in speed favours neither."""
    return (True, False) if index % 2 else (False, True)


@contextmanager
def drafting_server(
    name: str, model: str | None, server: str | None, settings: dict[str, Any]
) -> Iterator[DraftingServer]:
    """With neither `model` nor `server`, it has the standard model."""
    settings = {"speculation": "draft-model" if "draft_model" in settings else "ngram"} | settings
    refusal = BenchError(f"{name} needs a server that drafts, and its --speculation is off")
    if not server and settings["speculation"] == "off":
        raise refusal
    with serving(model, server, settings, False) as (address, _), Client(address) as client:
        info = client.model_info()
        if not info.speculation.method:
            raise refusal
        device = device_name(client)
        label = f"{info.model if model or server else STANDARD_NAME} in {info.dtype}"
        yield DraftingServer(client, label, device, info.speculation.method)
