import inspect
import os
import subprocess
import sys

import pytest
import torch

from octavo_kernels.elementwise import activation
from octavo_kernels.elementwise.reference.activation import gated_silu
from octavo_kernels.runtime.dispatch import operation
from tests.support.kernels import operations


@pytest.mark.parametrize(
    ("place", "is_interpreted", "is_launched"),
    [("cpu", "0", False), ("cpu", "1", True), ("meta", "0", True)],
)
def test_only_a_plain_cpu_runs_the_reference(monkeypatch, place, is_interpreted, is_launched):
    launches = []
    monkeypatch.setenv("TRITON_INTERPRET", is_interpreted)
    monkeypatch.setattr(activation, "gated_silu", launches.append)
    result = operation(gated_silu)(torch.ones(2, 4, device=place))
    assert (len(launches), result is None) == (is_launched, is_launched)


def test_each_operation_has_a_launcher_with_its_references_parameters(kernels, reference):
    assert {"linear", "bind_attention", "grouped_matmul"} <= operations().keys()
    for name in operations():
        launcher, plain = getattr(kernels, name), getattr(reference, name)
        assert launcher is not plain, name
        assert [*inspect.signature(launcher).parameters] == [*inspect.signature(plain).parameters]


def test_the_operations_import_without_triton():
    program = "import sys; sys.modules['triton'] = None\n"
    program += "from tests.support.kernels import operations; operations()"
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ)
