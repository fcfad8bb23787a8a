from collections import defaultdict
from itertools import accumulate

import torch
from torch import Tensor

from octavo_kernels.tensors import AddLora, LoraBatch, LoraLayer, LoraPool


class _Adapter:
    def __init__(self, pool: LoraPool, slot: int, rows: list[int]) -> None:
        self._pages = pool.pages
        self._page_table = pool.page_tables[slot]
        self._directory: list[list[int]] = pool.directory[slot].tolist()
        self._rows = torch.tensor(rows, device=pool.pages.device)

    def add(self, layer: LoraLayer, x: Tensor, y: Tensor) -> None:
        own_x = None
        ends = accumulate(layer.widths)
        for part, (width, end) in enumerate(zip(layer.widths, ends, strict=True)):
            rank, first_a, first_b, gain = self._directory[layer.first_module + part]
            if not rank:
                continue
            own_x = x[self._rows] if own_x is None else own_x
            a = self._vectors(first_a, rank, layer.num_inputs)
            shrunk = a[:, own_x].T if x.ndim == 1 else own_x @ a.T
            columns = y[:, end - width : end]
            out = columns[self._rows] + shrunk.float() @ self._vectors(first_b, rank, width).float()
            if gain >= 0:
                unbiased = out if layer.bias is None else out - layer.bias[end - width : end]
                out += unbiased * self._vectors(gain, 1, width)
            columns[self._rows] = out.to(y.dtype)

    def _vectors(self, first: int, count: int, width: int) -> Tensor:
        length = -(-width // 16) * 16
        per_page = self._pages.shape[1] // length
        pieces = []
        while count:
            page, index = divmod(first, per_page)
            run = min(count, per_page - index)
            values = self._pages[int(self._page_table[page]), index * length :][: run * length]
            pieces.append(values.view(run, length)[:, :width])
            first, count = first + run, count - run
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def bind_lora(batch: LoraBatch) -> AddLora:
    """A function of (layer, x, y) that turns the base model's y into each row's adapter's.

    x is [rows, inputs], or for an embedding [rows] of token ids; y is [rows, sum of widths].
    A module's y gains B A x, and then under DoRA is scaled by its gains, bias aside. Rows with
    no adapter are left alone, and whatever else the pages hold has no effect.
    """
    members: list[int] = batch.members.tolist()
    rows_by_slot: defaultdict[int, list[int]] = defaultdict(list)
    for slot, first, count, _ in batch.tiles[: int(batch.num_tiles)].tolist():
        rows_by_slot[slot] += members[first : first + count]
    adapters = [_Adapter(batch.pool, slot, rows) for slot, rows in rows_by_slot.items()]

    def add(layer: LoraLayer, x: Tensor, y: Tensor) -> None:
        for adapter in adapters:
            adapter.add(layer, x, y)

    return add
