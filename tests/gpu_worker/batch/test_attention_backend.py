"""What the runner relies on in an attention backend, whatever its metadata means."""

import numpy as np
import pytest
import torch

from gpu_worker.batch.attention_backend import TiledAttention
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import NO_ADAPTER, HostRows
from gpu_worker.batch.shapes import StepShape, graph_shapes, largest_shape
from gpu_worker.batch.step_buffer import StepBuffer
from octavo_kernels.attention.tiles import CascadeSpan
from octavo_kernels.runtime.tensors import PADDING

CPU = torch.device("cpu")
LIMITS = Limits(32, 256, 4096, 16, (), 1, 0, None)


@pytest.fixture(params=[(6, 2), (32, 1), (4, 4)], ids=str)
def backend(request):
    num_heads, num_kv_heads = request.param
    return TiledAttention(num_heads, [(num_kv_heads, 16)], torch.float32, CPU)


def random_rows(seed, num_prefills, has_cascade):
    generator = np.random.default_rng(seed)
    query_lens = np.ones(generator.integers(num_prefills + 2, 33), np.int32)
    query_lens[:num_prefills] = generator.integers(2, 19, num_prefills)
    context_lens = generator.integers(200, 4096, len(query_lens)).astype(np.int32)
    slots = np.arange(len(query_lens), dtype=np.int32)
    spans = [CascadeSpan(0, 160, slots[num_prefills:])] if has_cascade else []
    return HostRows(slots, query_lens, context_lens, slots * 0 + NO_ADAPTER, slots * 0, spans)


@pytest.mark.parametrize(("num_prefills", "has_cascade"), [(0, False), (0, True), (12, True)])
def test_a_step_fits_a_graph_of_the_next_size_up(backend, num_prefills, has_cascade):
    shapes = graph_shapes(LIMITS, backend)
    assert all(map(largest_shape(LIMITS, backend).holds, shapes))
    for seed in range(30):
        rows = random_rows(seed, num_prefills, has_cascade)
        num_tokens = int(rows.query_lens.sum())
        exact = StepShape(num_tokens, len(rows.slots), backend.plan(rows, False).capacity)
        padded = next(shape for shape in shapes if shape.holds(exact))
        assert padded.tokens < num_tokens + 64
        if not (num_prefills or has_cascade):
            assert padded.attention == backend.decode_capacity(padded.rows)


def test_a_small_step_leaves_none_of_a_larger_ones_work_in_the_buffer(backend):
    largest = largest_shape(LIMITS, backend)
    buffer = StepBuffer(largest.tokens, largest.rows, backend.sections(largest.attention), CPU)
    metadata = backend.metadata(buffer, largest.attention)
    assert metadata.shared.num_tiles == 0 and (metadata.decode == PADDING).all()
    for rows in (random_rows(0, 12, True), random_rows(1, 0, False)):
        buffer.write(largest.tokens, largest.rows, rows, backend.plan(rows, False).sections)
        assert (metadata.shared.num_tiles > 0) == bool(rows.cascade_spans)
        planned = torch.cat((metadata.prefill[:, 0], metadata.decode[:, 0]))
        assert set(planned.tolist()) == {PADDING, *rows.slots.tolist()}
