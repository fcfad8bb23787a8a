"""A healthy stream to run beside whatever might harm it."""

from contextlib import closing, contextmanager

import pytest

from octavo import Client, Completion
from tests.support.serving import wait_for, wait_until_idle

_PROMPT = list(range(40, 60))
_OPTIONS = {"ignore_eos": True, "logprobs": True}


def assert_same_output(completion, expected):
    """The other rows of a step change the order of float32 sums, and nothing more."""
    assert completion.token_ids == expected.token_ids
    assert completion.text == expected.text
    assert completion.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@contextmanager
def healthy_neighbour(address):
    """Runs all through the block, must say what it says alone, and must leave nothing held.

    The server's context must be too long for it to reach the end.
    """
    with Client(address, tenant="neighbour") as client:
        with closing(client.stream(_PROMPT, request_id="healthy", **_OPTIONS)) as stream:
            pieces = [next(stream)]
            yield
            num_steps = client.status().workers[0].num_steps
            wait_for(lambda: client.status().workers[0].num_steps > num_steps + 2, "more steps")
            assert client.cancel("healthy")
            beside = Completion.join([*pieces, *stream])
        wait_until_idle(address)
        alone = client.generate(_PROMPT, max_tokens=len(beside.token_ids), **_OPTIONS)
    assert_same_output(beside, alone)
