"""The best rates that the libraries reach on this device."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from octavo_kernels.bench.attention import Row, attention_flops
from octavo_kernels.bench.case import Call, Setup, Work
from octavo_kernels.bench.layers import matmul
from octavo_kernels.bench.timing import seconds_per_call

_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention 2": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass(frozen=True)
class Ceilings:
    """Each figure is a rate for one second."""

    copy_bytes: float  # read plus written
    matmul_flops: float
    attention_flops: float
    attention_library: str

    def bound(self, work: Work, is_prefill: bool) -> tuple[float, str]:
        """Returns the least seconds that the work can take, and the ceiling that sets them."""
        rate, name = self.matmul_flops, "matmul"
        if is_prefill:
            rate, name = self.attention_flops, "attention"
        return max((work.num_bytes / self.copy_bytes, "copy"), (work.num_flops / rate, name))


def measure_ceilings(setup: Setup) -> Ceilings:
    return Ceilings(_copy_rate(setup), _matmul_rate(setup), *_attention_rate(setup))


def _copy_rate(setup: Setup) -> float:
    source = setup.random(setup.sizes.step_tokens, 16 * setup.sizes.hidden)
    target = torch.empty_like(source)
    # In a graph a plain copy is a memcpy node, which a kernel can beat.
    ways: list[Call] = [partial(target.copy_, source), partial(torch.neg, source, out=target)]
    works = [Work(iter([call, call]), 2 * source.nbytes) for call in ways]
    return max(work.num_bytes / seconds_per_call(work, setup.device) for work in works)


def _matmul_rate(setup: Setup) -> float:
    tokens = setup.sizes.step_tokens
    shapes = [(inputs, sum(widths)) for inputs, widths in setup.sizes.linears.values()]
    works = (matmul(setup, tokens, *shape) for shape in [(tokens, tokens), *shapes])
    return max(work.num_flops / seconds_per_call(work, setup.device) for work in works)


def _attention_rate(setup: Setup) -> tuple[float, str]:
    sizes, length = setup.sizes, setup.sizes.long_tokens
    num_rows = sizes.step_tokens // length
    num_flops = attention_flops(sizes, [Row(length, length)] * num_rows)

    def calls() -> Iterator[Call]:
        while True:
            # Each query head has its own KV head, because every backend supports that.
            q, k, v = setup.random(3, num_rows, sizes.num_heads, length, sizes.head_dim)
            yield partial(F.scaled_dot_product_attention, q, k, v, is_causal=True)

    num_bytes = 4 * sizes.step_tokens * sizes.num_heads * sizes.head_dim * setup.dtype.itemsize
    rates = []
    for name, backend in _BACKENDS.items():
        # A backend that the device lacks warns, and then raises.
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"), sdpa_kernel(backend):
            seconds = seconds_per_call(Work(calls(), num_bytes), setup.device)
            rates.append((num_flops / seconds, name))
    return max(rates)
