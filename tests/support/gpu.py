"""Starts the servers of tests/gpu, which run side by side on one card."""

from contextlib import contextmanager

from octavo import LocalServer

DEVICE = "cuda"
_SETTINGS = {
    "dtype": "bfloat16",
    # By default, each of these caches takes a share of all free memory.
    "kv_host_bytes": 0,
    "peft_host_cache_size": 2 << 30,
    "peft_device_cache_percent": 0.01,
    # On a shared card, pacing would cut prompts by how busy the other tests are.
    "step_target_ms": 0,
    # Drafts need more kernels and graphs, which only the tests of drafts should wait for.
    "speculation": "off",
}


@contextmanager
def serve(model, capfd, **settings):
    """Yields the address of a bfloat16 server, and afterwards checks how it was warmed up.

    A model that has a KV cache needs `kv_blocks` among the settings, or it takes the whole card.
    """
    with LocalServer(model, device=DEVICE, **_SETTINGS | settings) as server:
        yield server.address
    assert_warmed_up(capfd.readouterr().err)


def assert_warmed_up(log):
    assert "step shapes" in log
    assert not [line for line in log.splitlines() if "compiled after start-up" in line]
