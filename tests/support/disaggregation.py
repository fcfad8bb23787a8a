"""A context worker and a generation worker, each behind a proxy, under one scheduler."""

from contextlib import ExitStack, contextmanager
from itertools import count

import pytest

from octavo import Client
from octavo_api.runtime.process import READY_PREFIX
from tests.support.checkpoints import TINY
from tests.support.programs import OCTAVO, Program, start_scheduler
from tests.support.proxy import Proxy
from tests.support.serving import random_prompts, wait_for, wait_until_idle

ROLES = ("context", "generation")
SAMPLED = {"max_tokens": 8, "temperature": 1.0, "seed": 5, "ignore_eos": True, "logprobs": True}

_serials = count()


class Pair:
    def __init__(self, client, address, proxies):
        self.client, self.address, self.proxies = client, address, proxies

    def status(self, role):
        address = self.proxies[role].address
        return next(w for w in self.client.status().workers if w.address == address)

    def ordinary(self, prompt, **options):
        """Block ids keep a request on one worker, and the salt keeps its blocks to itself."""
        salt = f"ordinary {next(_serials)}"
        return self.client.generate(prompt, return_block_ids=True, cache_salt=salt, **options)

    def context_only(self, prompt, **options):
        result = self.client.generate(prompt, request_type="context_only", **options)
        return result.context_phase_params

    def generation_only(self, prompt, params, **options):
        return self.client.generate(
            prompt, request_type="generation_only", context_phase_params=params, **options
        )

    def settle(self):
        for proxy in self.proxies.values():
            proxy.mend()
        wait_for(lambda: all(self.status(role).is_live for role in ROLES), "both workers")
        wait_until_idle(self.address)


@contextmanager
def start_pair(model, *flags, is_proxied=True, access=(), own=((), ()), planning=()):
    """`flags` are for both workers, `own` for each, and `planning` for the scheduler.

    `access` is for all three.
    """
    with ExitStack() as stack:
        command = (*OCTAVO, "worker", model, "--port", 0, "--dtype", "float32", *flags)
        workers = [
            stack.enter_context(Program(*command, *access, *its, "--role", role))
            for role, its in zip(ROLES, own, strict=True)
        ]
        addresses = [worker.wait_for_line("listening on ") for worker in workers]
        proxies = [stack.enter_context(Proxy(address)) for address in addresses]
        for proxy, address in zip(proxies, addresses, strict=True):
            proxy.address = proxy.address if is_proxied else address
        first, second = (proxy.address for proxy in proxies)
        scheduler = stack.enter_context(
            start_scheduler(first, "--worker-address", second, *access, *planning)
        )
        # On a GPU they compile kernels first.
        wait_for(
            lambda: all(READY_PREFIX in w.output or w.process.poll() for w in workers),
            "the workers",
            300,
        )
        assert not any(worker.process.poll() for worker in workers)
        address = scheduler.wait_until_ready()
        client = stack.enter_context(Client(address))
        pair = Pair(client, address, dict(zip(ROLES, proxies, strict=True)))
        pair.settle()
        yield pair


def new_prompt(length=100):
    return random_prompts([length], TINY["vocab_size"], next(_serials))[0]


def assert_same(result, expected):
    assert (result.token_ids, result.finish_reason) == (expected.token_ids, expected.finish_reason)
    assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert result.usage.num_output_tokens == expected.usage.num_output_tokens


@contextmanager
def growth(pair, role):
    """Yields a function that gives a counter's rise since."""
    before = pair.status(role)
    yield lambda name: getattr(pair.status(role), name) - getattr(before, name)
