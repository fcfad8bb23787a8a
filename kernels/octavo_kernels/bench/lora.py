"""The cases of LoRA. A call covers the seven projections of one layer."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor

from octavo_kernels.bench.case import Call, Case, Setup, Work
from octavo_kernels.lora import bind_lora
from octavo_kernels.lora.tiles import AddLora, plan_lora_tiles
from octavo_kernels.runtime.tensors import PADDING, LoraBatch, LoraLayer, LoraPool

# These are the `adapters` workload's, on a worker with default settings.
_RANKS = (8, 16, 32, 64)
_MAX_RANK = 256
_RANKS_PER_PAGE = 8
_ROWS_PER_ADAPTER = 8
_WEIGHT_STD = 0.02


def lora_cases(setup: Setup) -> list[Case]:
    cases = []
    for num_tokens in setup.sizes.token_counts:
        count = min(num_tokens, setup.sizes.num_rows // _ROWS_PER_ADAPTER)
        ranks = [_RANKS[slot % len(_RANKS)] for slot in range(count)]
        name = f"LoRA, adapters={count}, tokens={num_tokens}"
        cases.append(Case(name, partial(_lora, setup, num_tokens, ranks), setup.sizes.num_layers))
    return cases


def _lora(setup: Setup, num_tokens: int, ranks: list[int]) -> Work:
    layers: list[LoraLayer] = []
    modules: list[tuple[int, int]] = []
    for num_inputs, widths in setup.sizes.linears.values():
        layers.append(LoraLayer(len(modules), num_inputs, widths, _MAX_RANK, None))
        modules += [(num_inputs, width) for width in widths]
    values_per_rank = sum(map(sum, modules))
    page_elements = _RANKS_PER_PAGE * values_per_rank
    num_pages, page_tables, directory = _lay_out(setup, modules, ranks, page_elements)
    slots = (np.arange(num_tokens) * len(ranks) // num_tokens).astype(np.int32)
    tiles, members = plan_lora_tiles(slots, num_tokens)
    lists = (setup.ints([len(tiles)]), setup.ints(tiles), setup.ints(members))

    def calls() -> Iterator[Call]:
        while True:
            pages = setup.random(num_pages, page_elements, std=_WEIGHT_STD)
            add = bind_lora(LoraBatch(LoraPool(pages, page_tables, directory), *lists))
            operands = [
                (
                    it,
                    setup.random(num_tokens, it.num_inputs),
                    setup.random(num_tokens, sum(it.widths)),
                )
                for it in layers
            ]
            yield partial(_add_all, add, operands)

    # Each y is read and written.
    values_per_token = sum(layer.num_inputs + 2 * sum(layer.widths) for layer in layers)
    num_values = sum(ranks) * values_per_rank + num_tokens * values_per_token
    num_flops = 2 * sum(ranks[slot] for slot in slots) * values_per_rank
    return Work(calls(), num_values * setup.dtype.itemsize, num_flops)


def _add_all(add: AddLora, operands: list[tuple[LoraLayer, Tensor, Tensor]]) -> None:
    for layer, x, y in operands:
        add(layer, x, y)


def _lay_out(
    setup: Setup, modules: list[tuple[int, int]], ranks: list[int], page_elements: int
) -> tuple[int, Tensor, Tensor]:
    """Returns the page count, page tables and directory. Each A and B has pages of its own."""
    directory = np.full((len(ranks), len(modules), 4), PADDING)
    counts = []
    for entries, rank in zip(directory, ranks, strict=True):
        page = 0
        for entry, lengths in zip(entries, modules, strict=True):
            entry[0] = rank
            for column, length in enumerate(lengths, 1):
                per_page = page_elements // length
                entry[column] = page * per_page
                page += -(-rank // per_page)
        counts.append(page)
    # The width is a multiple of 16, as a worker's is, since other strides get another kernel.
    is_used = np.arange(-(-max(counts) // 16) * 16) < np.array(counts)[:, None]
    tables = np.zeros(is_used.shape, np.int32)
    tables[is_used] = np.arange(sum(counts))
    return sum(counts), setup.ints(tables), setup.ints(directory)
