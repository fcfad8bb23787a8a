"""Adapters beside peft's model for each, and what a server says of them."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from octavo_api.adapter_folder import find_files
from scheduler_service.peft.formats import sources
from scheduler_service.peft.formats.generation import BaseVocabulary
from tests.support import parity
from tests.support.adapters import pieces, save_peft

PROMPT = list(range(20, 37))
OPTIONS = parity.OPTIONS | {"max_tokens": 4}


@contextmanager
def single_threaded():
    """Limits torch to one thread. On a busy machine, more slow a tiny model tenfold by spinning."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)


@dataclass(frozen=True)
class Sample:
    folder: Path
    model: torch.nn.Module

    @property
    def files(self):
        return {piece.name: piece.data for piece in pieces(self.folder, size=1 << 30)}

    def stored(self, capacity):
        """The bytes that a scheduler would send a worker."""
        with sources.converted(find_files(self.folder), capacity, BaseVocabulary()) as converted:
            converted.write(self.folder / "stored")
        return (self.folder / "stored").read_bytes()

    @single_threaded()
    def assert_gave(self, completion, prompt=PROMPT):
        parity.assert_greedy_match(self.model, prompt, completion, self.folder.name)

    def assert_served_as(self, client, adapter, prompt=PROMPT, **options):
        completion = client.generate(prompt, adapter=adapter, timeout=60, **OPTIONS | options)
        self.assert_gave(completion, prompt)
        return completion


@single_threaded()
def make_sample(folder, model, seed=0, **options):
    options = {"target_modules": "all-linear"} | options
    return Sample(folder, save_peft(folder, model, seed, **options))


def base_sample(model):
    return Sample(Path("base"), model)


def listed(client):
    return {adapter.name: adapter for adapter in client.list_adapters()}


def cache_status(client):
    return client.status().workers[0].adapter_cache


def stored_file(state_dir, adapter):
    return state_dir / "adapters" / "versions" / f"{adapter.digest}.safetensors"
