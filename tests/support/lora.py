"""Device adapter pools for kernel tests and timings."""

import numpy as np
import torch

from octavo_api.adapter_format import StoredModule, StoredTensor
from octavo_api.adapter_pages import NO_GAIN, lay_out, padded
from octavo_api.v1 import worker_pb2
from octavo_kernels.lora.tiles import plan_lora_tiles
from octavo_kernels.runtime.tensors import LoraBatch, LoraPool


def fill_pool(pages, shapes, ranks, has_gains=(), first_page=0):
    """Writes random adapters into scattered pages from `first_page` up.

    `shapes` holds each module's (inputs, outputs), and `ranks` each adapter's rank by module.
    Returns the pool, and by (slot, module) its A, B, gains and offsets.
    """
    capacity = worker_pb2.AdapterCapacity(page_elements=pages.shape[1])
    for index, (num_inputs, num_outputs) in enumerate(shapes):
        capacity.modules.add(name=str(index), num_inputs=num_inputs, num_outputs=num_outputs)
    free = (first_page + torch.randperm(len(pages) - first_page)).tolist()
    tables = torch.zeros(len(ranks), padded(len(free)), dtype=torch.int32)
    directory = torch.zeros(len(ranks), len(shapes), 4, dtype=torch.int32)
    directory[..., 3] = NO_GAIN
    weights = {}
    for slot, own_ranks in enumerate(ranks):
        parts = ("a", "gain") if slot in has_gains else ("a",)
        stored = {
            str(index): StoredModule(1, {}, dict.fromkeys(parts, StoredTensor("", (rank,), 0, 0)))
            for index, rank in enumerate(own_ranks)
            if rank or slot in has_gains
        }
        layout = lay_out(stored, capacity)
        table = [free.pop() for _ in range(layout.num_pages)]
        tables[slot, : len(table)] = torch.tensor(table)
        for name, place in layout.placements.items():
            index = int(name)
            directory[slot, index] = torch.tensor(list(vars(place).values()))
            a = _write_random(pages, table, place.first_a, place.rank, shapes[index][0])
            b = _write_random(pages, table, place.first_b, place.rank, shapes[index][1])
            extra = _write_random(pages, table, place.gain, 2 * (place.gain >= 0), shapes[index][1])
            weights[slot, index] = (a, b.T, 1 + extra[:1].sum(dim=0), extra[1:].sum(dim=0))
    return LoraPool(pages, tables.to(pages.device), directory.to(pages.device)), weights


def _write_random(pages, table, first, count, width):
    vectors = (0.2 * torch.randn(int(count), width)).to(pages)
    for number, vector in enumerate(vectors, first):
        page, index = divmod(number, pages.shape[1] // padded(width))
        pages[table[page], index * padded(width) :][:width] = vector
    return vectors.double()


def lora_batch(pool, adapter_slots):
    tiles, members = plan_lora_tiles(np.array(adapter_slots, np.int32), len(adapter_slots))
    lists = ([len(tiles)], tiles, members)
    return LoraBatch(
        pool, *(torch.tensor(x, dtype=torch.int32, device=pool.pages.device) for x in lists)
    )
