"""The servers that the tests of request options share. Name this module in `pytest_plugins`.

Tests import it before pytest loads it, which warns unless it finds PYTEST_DONT_REWRITE here.
"""

import asyncio
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import grpc
import pytest
import torch
from transformers import AutoTokenizer

from octavo import AsyncClient, Client, Completion
from octavo.client.request import build_request
from octavo.client.transport.errors import octavo_errors
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from tests.support.checkpoints import GPT2, tiny_model
from tests.support.rig import start_rig
from tests.support.served_adapters import make_sample, single_threaded
from tests.support.serving import wait_for, wait_until_idle

VOCAB_SIZE, END_ID = 320, 2
NUM_GPT2_IDS, PADDED_VOCAB_SIZE = 50257, 50432
MAX_UNREAD_LOGITS_BYTES = 48 << 20
_PROCESSORS = "tests.support.processors"
_BY_PATH = {name: name for name in ("force", "nudge", "spoil", "fail", "count_requests")}
_BY_PATH |= {"batched": "force_all"}
PROCESSOR_NAMES = sorted([*_BY_PATH, "installed"])


class Pending:
    """A stream that has been sent, and that nobody reads until it is asked for."""

    def __init__(self, call):
        self.call = call
        self.responses = []

    def read(self):
        with octavo_errors():
            self.responses.append(next(self.call))
        return self.responses[-1]

    def result(self):
        with octavo_errors():
            self.responses.extend(self.call)
        return Completion.join([p for r in self.responses for p in Completion.split(r)])


class Served:
    """A server, beside transformers' model of what it serves."""

    def __init__(self, address, model, channel, hold=None):
        self.address, self.model, self.hold = address, model, hold
        self.client = Client(address)
        self.stub = ExecutorStub(channel)

    def generate(self, prompt, **options):
        return self.client.generate(prompt, timeout=60, **options)

    def start(self, prompt, stub=None, **options):
        request = build_request(prompt, options, "")
        return Pending((stub or self.stub).GenerateStream(request, timeout=60))

    def enqueue(self, prompt, **options):
        """Under `hold`: returns once the planner has the request, so that the order is known."""
        before = self.num_sequences()
        pending = self.start(prompt, **options)
        wait_for(lambda: self.num_sequences() > before, "the request to be queued")
        return pending

    def generate_each(self, requests):
        """Sends (prompt, options) pairs at once. A failure is returned in its request's place."""

        async def run():
            async with AsyncClient(self.address) as client, client.multiplex() as multiplexer:
                jobs = (multiplexer.generate(prompt, **options) for prompt, options in requests)
                return await asyncio.wait_for(asyncio.gather(*jobs, return_exceptions=True), 120)

        return asyncio.run(run())

    def generate_together(self, requests):
        """No step ends until all are queued. Each request must be one sequence at first."""
        with self.hold():
            pending = [self.start(prompt, **options) for prompt, options in requests]
            wait_for(lambda: self.num_sequences() == len(requests), "all to be queued")
        return [one.result() for one in pending]

    def worker(self):
        return self.client.status().workers[0]

    def num_sequences(self):
        worker = self.worker()
        return worker.num_running + worker.num_waiting

    @contextmanager
    def recording(self, is_idle_after=True):
        """Yields a list, which then gets the stats of the block's steps."""
        wait_until_idle(self.address)
        steps, before = [], self.worker().num_steps
        yield steps
        if is_idle_after:
            wait_until_idle(self.address)
        steps += self.client.stats(before)


@contextmanager
def connect(address, model, hold=None):
    # gRPC's default options, as a client in another language would have.
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        served = Served(address, model, channel, hold)
        with served.client:
            yield served


@contextmanager
def serve(folder, model, *scheduler_flags, **worker_settings):
    model.save_pretrained(folder / "model")
    flags = ("--state-dir", folder / "state", *scheduler_flags)
    with (
        start_rig(folder / "model", *flags, **worker_settings) as rig,
        connect(rig.address, model, rig.hold) as served,
    ):
        yield served


@contextmanager
def _installing_a_processor(folder):
    """Workers started in the block find a distribution with an entry point."""
    info = folder / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[octavo.logits_processors]\ninstalled = {_PROCESSORS}:force\n"
    )
    paths = [folder, Path(__file__).parents[2], os.environ.get("PYTHONPATH")]
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, filter(None, paths)))):
        yield


@pytest.fixture(scope="module")
def one_thread():
    with single_threaded():
        yield


@pytest.fixture(scope="session")
def option_model():
    return tiny_model(max_position_embeddings=65536)


@pytest.fixture(scope="session")
def option_adapters(option_model, tmp_path_factory):
    """Returns the adapters by name, each with peft's model. `roomy` and `tight` have them all."""
    folder = tmp_path_factory.mktemp("option-adapters")
    head = {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
    return {
        "layers": make_sample(folder / "layers", option_model),
        "head": make_sample(folder / "head", option_model, seed=1, **head),
    }


@contextmanager
def _serve_llama(folder, model, adapters, *flags, **settings):
    paths = [f"{name}={_PROCESSORS}:{function}" for name, function in _BY_PATH.items()]
    with ExitStack() as stack:
        with _installing_a_processor(folder):
            served = stack.enter_context(
                serve(folder, model, *flags, logits_processor=paths, **settings)
            )
        for name, sample in adapters.items():
            served.client.add_adapter(name, sample.folder)
        yield served


@pytest.fixture(scope="session")
def roomy(option_model, option_adapters, tmp_path_factory):
    """A tiny llama with no tokenizer, and room for anything."""
    folder = tmp_path_factory.mktemp("roomy")
    with _serve_llama(folder, option_model, option_adapters, kv_blocks=4096) as served:
        yield served


@pytest.fixture(scope="session")
def tight(option_model, option_adapters, tmp_path_factory):
    """The same model, with 4 slots, 16 tokens a step and 12 blocks."""
    folder, flags = tmp_path_factory.mktemp("tight"), ("--request-stats-max-iterations", 200)
    sizes = {"kv_blocks": 12, "max_batch_size": 4, "max_batch_tokens": 16}
    with _serve_llama(folder, option_model, option_adapters, *flags, **sizes) as served:
        yield served


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    return AutoTokenizer.from_pretrained(GPT2)


@pytest.fixture(scope="session")
def wide(gpt2_tokenizer, tmp_path_factory):
    """A tiny gpt2 with the real tokenizer, and padding ids that have the largest logits.

    It has 4 slots, and no patience with a client that keeps it waiting.
    """
    folder = tmp_path_factory.mktemp("wide")
    model = tiny_model("gpt2", vocab_size=PADDED_VOCAB_SIZE, eos_token_id=NUM_GPT2_IDS - 1)
    with torch.no_grad():
        model.transformer.wte.weight[NUM_GPT2_IDS:] *= 3
    gpt2_tokenizer.save_pretrained(folder / "model")
    flags = ["--max-sequence-idle-seconds", 0.2, "--max-callback-seconds", 1]
    flags += ["--max-unread-logits-bytes", MAX_UNREAD_LOGITS_BYTES]
    with serve(folder, model, *flags, kv_blocks=128, max_batch_size=4) as served:
        yield served
