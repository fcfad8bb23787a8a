"""An adapter's layout in cache pages, by which the scheduler counts and the worker packs.

An adapter is a set of vectors: each row of A, each column of B, and for some modules a vector of
gains and one of offsets, which DoRA, biases and norms use. A vector never straddles pages. Vectors
of one padded length are numbered as if they alone filled the adapter's pages, so number v is in
page `v // per_page` at `v % per_page * length`, where `per_page = page_elements // length`. Each
expert's vectors follow the previous expert's. A classification head takes whole pages after these.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from octavo_api.adapter_format import StoredModule
from octavo_api.v1 import worker_pb2

# Vectors start on a multiple of this, for wide loads.
ALIGNMENT = 16
NO_GAIN = -1
MAX_LABELS = 1 << 14


@dataclass(frozen=True)
class Placement:
    """Gives the numbers of a module's first vectors. Its other vectors follow them in order."""

    rank: int
    first_a: int
    first_b: int
    gain: int


@dataclass(frozen=True)
class PageLayout:
    num_pages: int
    placements: dict[str, Placement]
    classifier_pages: range


def padded(length: int) -> int:
    return -(-length // ALIGNMENT) * ALIGNMENT


def base_vocab_size(module: worker_pb2.AdapterModule) -> int:
    """Returns how many rows an embedding or a head has in the model's checkpoint."""
    return (module.num_inputs if module.is_embedding else module.num_outputs) - module.num_spare_ids


def part_shapes(
    module: worker_pb2.AdapterModule, rank: int, num_rows: int = 0, vocab_size: int = 0
) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor that an adapter may have for a module."""
    inputs, outputs = module.num_inputs, module.num_outputs
    shapes: dict[str, tuple[int, ...]] = {"bias": (outputs,)} if module.has_bias else {}
    if module.is_norm:
        return shapes | {"norm_weight": (outputs,)}
    if count := module.num_experts:
        return {"a": (count, rank, inputs), "b": (count, outputs, rank)}
    if module.is_embedding or module.is_head:
        size = vocab_size or base_vocab_size(module)
        hidden = outputs if module.is_embedding else inputs
        inputs, outputs = (size, hidden) if module.is_embedding else (hidden, size)
        shapes |= {"weight": (size, hidden), "rows": (num_rows, hidden)}
    vectors = dict.fromkeys(("magnitude", "gain", "b_bias"), (outputs,))
    return shapes | vectors | {"a": (rank, inputs), "b": (outputs, rank)}


def stored_shapes(
    module: worker_pb2.AdapterModule, own: StoredModule
) -> dict[str, tuple[int, ...]]:
    return part_shapes(module, own.lora_rank, len(own.token_ids), own.vocab_size)


def exceeds_rank(module: worker_pb2.AdapterModule, own: StoredModule, max_rank: int) -> bool:
    """Replaced rows may take a module past `max_rank`, up to its full rank."""
    most = max(max_rank, min(module.num_inputs, module.num_outputs))
    return "weight" not in own.tensors and (own.lora_rank > max_rank or own.rank > most)


def lay_out(stored: Mapping[str, StoredModule], capacity: worker_pb2.AdapterCapacity) -> PageLayout:
    """Places an adapter's modules in pages. All of them must be among the model's modules."""
    runs = []
    for module in capacity.modules:
        if own := stored.get(module.name):
            count = own.rank * (module.num_experts or 1)
            runs.append((padded(module.num_inputs), module.name, "a", count))
            runs.append((padded(module.num_outputs), module.name, "b", count + 2 * own.has_gain))
    firsts, page, offset = {}, 0, 0
    # Runs of equal length lie together, which leaves no gaps between them.
    for length, name, side, count in sorted(runs, reverse=True):
        per_page = capacity.page_elements // length
        first = page * per_page + min(-(-offset // length), per_page)
        firsts[name, side] = first
        if count:
            page, index = divmod(first + count - 1, per_page)
            offset = (index + 1) * length
    placements = {
        name: Placement(
            own.rank,
            firsts[name, "a"],
            firsts[name, "b"],
            firsts[name, "b"] + own.rank if own.has_gain else NO_GAIN,
        )
        for name, own in stored.items()
        if not own.is_classifier
    }
    head = (it for own in classifier_of(stored).values() for it in own.tensors.values())
    num_pages = page + 1 + -(-sum(math.prod(it.shape) for it in head) // capacity.page_elements)
    return PageLayout(num_pages, placements, range(page + 1, num_pages))


def classifier_of(stored: Mapping[str, StoredModule]) -> dict[str, StoredModule]:
    return {name: own for name, own in stored.items() if own.is_classifier}


def stored_classifier_problem(
    stored: Mapping[str, StoredModule], capacity: worker_pb2.AdapterCapacity
) -> tuple[str, str] | None:
    head = classifier_of(stored).items()
    shapes = {name: {part: it.shape for part, it in own.tensors.items()} for name, own in head}
    return classifier_problem(shapes, capacity.classifier_layers) if shapes else None


def classifier_problem(
    shapes: Mapping[str, Mapping[str, tuple[int, ...]]], layers: Sequence[worker_pb2.AdapterModule]
) -> tuple[str, str] | None:
    """Returns what keeps a head with these tensors from being served, and where, if anything."""
    if unknown := shapes.keys() - {layer.name for layer in layers}:
        return min(unknown), "the served model's classification head has no such layer"
    for layer in layers:
        own, width = shapes.get(layer.name, {}), layer.num_outputs
        if layer.is_absent or not width:
            for part in ("weight", "bias") if layer.has_bias else ("weight",):
                if part not in own:
                    problem = "is missing, and the head needs it. List it in modules_to_save"
                    return f"{layer.name}.{part}", problem
        width = width or next(iter(own["weight"]), 0)
        if not (layer.num_outputs or 0 < width <= MAX_LABELS):
            return layer.name, f"must have 1 to {MAX_LABELS} labels"
        wanted: dict[str, tuple[int, ...]] = {"bias": (width,)} if layer.has_bias else {}
        wanted["weight"] = (width,) if layer.is_norm else (width, layer.num_inputs)
        if "a" in own and "b" in own and not layer.is_norm:
            rank = next(iter(own["a"]), 0) or 1
            wanted |= {"a": (rank, layer.num_inputs), "b": (width, rank)}
        for part, shape in own.items():
            if shape != wanted.get(part):
                needed = list(wanted[part]) if part in wanted else "no such tensor"
                problem = f"has shape {list(shape)}, but the served model needs {needed}"
                return f"{layer.name}.{part}", problem
    return None
