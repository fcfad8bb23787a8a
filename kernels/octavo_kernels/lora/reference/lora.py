from collections import defaultdict
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.elementwise.reference.activation import activate
from octavo_kernels.lora.tiles import AddLora
from octavo_kernels.runtime.tensors import LoraBatch, LoraLayer, LoraPool


def read_vectors(pool: LoraPool, slot: int, first: int, count: int, width: int) -> Tensor:
    """Returns consecutive vectors of the adapter in a slot, [count, width]."""
    length = -(-width // 16) * 16
    per_page = pool.pages.shape[1] // length
    pieces = []
    while count:
        page, index = divmod(first, per_page)
        run = min(count, per_page - index)
        values = pool.pages[int(pool.page_tables[slot, page]), index * length :][: run * length]
        pieces.append(values.view(run, length)[:, :width])
        first, count = first + run, count - run
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


class _Adapter:
    def __init__(self, pool: LoraPool, slot: int, rows: dict[int, list[int]]) -> None:
        """`rows` has the adapter's rows by expert. A layer with no experts has only expert 0."""
        self._vectors = partial(read_vectors, pool, slot)
        self._directory: list[list[int]] = pool.directory[slot].tolist()
        self._rows = {it: torch.tensor(own, device=pool.pages.device) for it, own in rows.items()}

    def add(self, layer: LoraLayer, x: Tensor, y: Tensor) -> None:
        for expert, rows in self._rows.items():
            self._add_rows(layer, expert, rows, x, y)

    def _add_rows(self, layer: LoraLayer, expert: int, rows: Tensor, x: Tensor, y: Tensor) -> None:
        own_x = None
        ends = accumulate(layer.widths)
        for part, (width, end) in enumerate(zip(layer.widths, ends, strict=True)):
            rank, first_a, first_b, gain = self._directory[layer.first_module + part]
            if not rank and gain < 0:
                continue
            columns = y[:, end - width : end]
            out = columns[rows].float()
            if gain >= 0:
                gains, offsets = self._vectors(gain, 2, width)
                out += offsets
            if rank:
                own_x = x[rows // (len(y) // len(x))] if own_x is None else own_x
                a = self._vectors(first_a + expert * rank, rank, layer.num_inputs)
                shrunk = a[:, own_x].T if x.ndim == 1 else own_x @ a.T
                out += shrunk.float() @ self._vectors(first_b + expert * rank, rank, width).float()
            if gain >= 0:
                unbiased = out if layer.bias is None else out - layer.bias[end - width : end]
                out += (unbiased - offsets) * gains
            columns[rows] = out.to(y.dtype)


def bind_lora(batch: LoraBatch) -> AddLora:
    """Returns a function of (layer, x, y) that adds each row's adapter to the base model's y.

    x is [rows, inputs], or for an embedding [rows] of token ids; y is [rows, sum of widths]. B A x
    is added to a module's y. If the module has gains, all but the bias is then scaled by them, and
    its offsets are added. Rows with no adapter are left alone, and whatever else the pages hold has
    no effect. If the batch is routed, the rows are pairs of a token and an expert, and x may have
    one row for each token instead.

    The function returns y. Given an `activation`, it returns that of y, and y is left undefined.
    `is_x_ready` promises that the previous kernel is the one that makes y, and that it lets no
    later kernel start before x is complete.
    """
    members: list[int] = batch.members.tolist()
    rows_by_slot: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
    for slot, first, count, expert in batch.tiles[: int(batch.num_tiles)].tolist():
        if slot >= 0:
            rows_by_slot[slot].setdefault(expert, []).extend(members[first : first + count])
    adapters = [_Adapter(batch.pool, slot, rows) for slot, rows in rows_by_slot.items()]

    def add(
        layer: LoraLayer,
        x: Tensor,
        y: Tensor,
        is_x_ready: bool = False,
        activation: Activation | None = None,
    ) -> Tensor:
        for adapter in adapters:
            adapter.add(layer, x, y)
        return activate(y, activation) if activation else y

    return add
