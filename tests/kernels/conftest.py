"""Kernels run compiled where there is a GPU, and in Triton's interpreter elsewhere."""

import pytest
import torch

from tests.support.kernels import launchers, references


@pytest.fixture(autouse=True)
def device(monkeypatch):
    pytest.importorskip("triton")
    torch.manual_seed(0)
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    pytest.importorskip("triton", minversion="3.9")  # older interpreters fail on new NumPy
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cpu")


# The interpreter has no working bfloat16.
@pytest.fixture(
    params=[torch.float32, torch.bfloat16 if torch.cuda.is_available() else torch.float16], ids=str
)
def dtype(request):
    return request.param


@pytest.fixture
def kernels():
    return launchers()


@pytest.fixture
def reference():
    return references()
