import atexit
import gc
import os
from importlib.util import find_spec
from unittest.mock import patch

import pytest

from octavo_api.runtime.process import collect_seldom, importing
from tests.support.interpreter import trim_interpreter

with importing():
    import torch

    from tests.support.kernels import launchers

    if find_spec("triton") and not torch.cuda.is_available():
        # Triton picks its interpreter when it is imported, which transformers may do at any time.
        # The variable is then dropped, so that the servers that tests start take the CPU path.
        with patch.dict(os.environ, TRITON_INTERPRET="1"):
            launchers()
            trim_interpreter()

# Servers inherit this. A tiny model gains nothing from more threads, and on a busy machine their
# spinning slows it tenfold. It is set once, since gRPC's threads may read the environment later.
os.environ["OMP_NUM_THREADS"] = "1"

# Triton's bindings report frozen objects as leaks.
atexit.register(gc.unfreeze)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each full collection of garbage would otherwise walk all of torch and transformers."""
    collect_seldom()
    with importing():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    """No test may touch the developer's own adapters."""
    with patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path_factory.mktemp("state"))):
        yield


@pytest.fixture(autouse=True)
def same_random_numbers():
    """Otherwise they would depend on the tests that this process ran before."""
    torch.default_generator.manual_seed(0)


# They go first, so that no process is left alone with one at the end.
_SLOWEST_FILES = ("test_parity.py", "test_chaos.py", "test_adapter_parity.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in _SLOWEST_FILES)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
