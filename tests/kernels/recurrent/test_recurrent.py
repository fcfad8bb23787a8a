"""The convolution and the scans, on ragged rows among padding, with NaN in all that is unused."""

from dataclasses import dataclass

import pytest
import torch

from octavo_kernels.gemm.reference.block_diagonal import block_diagonal_matmul
from octavo_kernels.recurrent.reference.conv import causal_conv
from octavo_kernels.recurrent.reference.lru import rg_lru
from octavo_kernels.recurrent.reference.ssm import selective_scan
from octavo_kernels.recurrent.tensors import LruWeights, RecurrentBatch, ScanWeights
from octavo_kernels.runtime.tensors import PADDING, StepRows

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")

# The interpreter scans value by value.
IS_COMPILED = torch.cuda.is_available()
NUM_SLOTS, NUM_PADDING = 12, 3
HALF = {"atol": 1e-3, "rtol": 1.6e-2}


@dataclass(frozen=True)
class Step:
    batch: RecurrentBatch
    num_tokens: int  # before the padding
    with_state: list[int]  # slots
    dtype: torch.dtype

    def tokens(self, width, stride=None):
        count = self.num_tokens + NUM_PADDING
        values = torch.randn(count, stride or width, device=self.batch.rows.device)
        values[self.num_tokens :] = torch.nan
        return values.to(self.dtype)[:, -width:]

    def assert_same(self, kernels, operation, arguments, *sizes, dtype=torch.float32, after=()):
        """The middle one of three layers is the operation's."""
        pool = torch.full((NUM_SLOTS, 3, *sizes), torch.nan, device=self.batch.rows.device)
        pool[self.with_state] = torch.randn_like(pool[self.with_state])
        pools = [pool.to(dtype, copy=True) for _ in range(2)]
        ours, expected = (
            function(*arguments, own[:, 1], self.batch, *after)[: self.num_tokens]
            for function, own in zip(
                (getattr(kernels, operation.__name__), operation), pools, strict=True
            )
        )
        close = {"atol": 1e-4, "rtol": 1e-4}
        torch.testing.assert_close(ours, expected, **close if ours.itemsize == 4 else HALF)
        torch.testing.assert_close(*pools, equal_nan=True, **close)


def make_step(counts, device, dtype):
    """Every other row goes on from earlier tokens."""
    slots = [*range(NUM_SLOTS - 1, NUM_SLOTS - len(counts), -1), 0]
    earlier = [7 * (row % 2) for row in range(len(counts))]
    padded = torch.tensor([*counts, 0, 0])
    token_rows = torch.arange(len(padded)).repeat_interleave(padded)
    *columns, context_lens = (
        torch.as_tensor(values).to(device, torch.int32)
        for values in (
            [*slots, PADDING, PADDING],
            [0, *padded.cumsum(0)],
            [*token_rows, *[PADDING] * NUM_PADDING],
            padded + torch.tensor([*earlier, 0, 0]),
        )
    )
    batch = RecurrentBatch.of(StepRows(*columns), context_lens)
    return Step(batch, sum(counts), slots[1::2], dtype)


@pytest.mark.parametrize(
    ("taps", "width", "is_full"), [(4, 528, True), (2, 7, False), (6, 24, True)]
)
def test_causal_conv(kernels, device, dtype, taps, width, is_full):
    step = make_step([1, 1, 2, 2, 3, 19, 4, 3, 9], device, dtype)
    weight, bias = torch.randn(taps, width).to(device, dtype), torch.randn(width).to(device, dtype)
    arguments = (step.tokens(width, 2 * width), weight, bias if is_full else None)
    step.assert_same(kernels, causal_conv, arguments, taps - 1, width, dtype=dtype, after=[is_full])


@pytest.mark.parametrize(("blocks", "inputs", "outputs"), [(1, 160, 200), (3, 20, 40), (1, 3, 96)])
def test_block_diagonal_matmul(kernels, device, dtype, blocks, inputs, outputs):
    x = torch.randn(70, blocks * inputs + 32).to(device, dtype)
    x[:, -32:] = torch.nan
    weight = (torch.randn(blocks, inputs, outputs) * inputs**-0.5).to(device, dtype)
    expected = x[:, :-32].double() @ torch.block_diag(*weight.double())
    for matmul in (kernels.block_diagonal_matmul, block_diagonal_matmul):
        close = {} if dtype == torch.float32 else HALF
        torch.testing.assert_close(matmul(x[:, :-32], weight), expected.to(dtype), **close)


@pytest.fixture
def few_lanes(monkeypatch):
    """So that lanes take several rows each, as they do for a real model."""
    monkeypatch.setattr("octavo_kernels.recurrent.recurrence._LANE_PROGRAMS", 3)


@pytest.mark.parametrize(
    ("width", "size"), [(5120, 16), (300, 40), (40, 3)][0 if IS_COMPILED else 2 :]
)
def test_selective_scan(kernels, device, dtype, few_lanes, width, size):
    step = make_step([1, 1, 2, 150 if IS_COMPILED else 11, 8], device, dtype)
    a, (d, bias) = -torch.randn(size, width).exp(), torch.randn(2, width)
    # A plain softplus would overflow in the first channel.
    bias[:2] = torch.tensor([100, -100])
    weights = ScanWeights(a.to(device), d.to(device), (bias - 3).to(device))
    x, gate, time_steps = step.tokens(width), step.tokens(width, 2 * width), step.tokens(width)
    x[:, 0] /= 100
    arguments = (x, gate, time_steps, step.tokens(2 * size, 2 * size + 16), weights)
    step.assert_same(kernels, selective_scan, arguments, size, width)


@pytest.mark.parametrize("width", [2560, 20][0 if IS_COMPILED else 1 :])
def test_rg_lru(kernels, device, dtype, few_lanes, width):
    step = make_step([1, 1, 70, 2, *([300, 64] if IS_COMPILED else [])], device, dtype)
    log_decay = -0.2 - torch.rand(width, device=device)
    weights = LruWeights(torch.randn(width, 2, device=device) / 2, log_decay)
    arguments = (step.tokens(width), step.tokens(width, 2 * width), step.tokens(2 * width), weights)
    step.assert_same(kernels, rg_lru, arguments, width)
