import pytest
import torch
import torch.nn.functional as F

from octavo_kernels.runtime.tensors import NormChanges
from tests.support.lora import fill_pool

WIDTH, EPS = 200, 1e-5
RELATIVE_ERROR = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@pytest.mark.parametrize("has_bias", [False, True])
def test_each_row_has_its_own_adapters_norm(kernels, reference, device, dtype, has_bias):
    pages = torch.full((20, 208), torch.nan, dtype=dtype, device=device)
    pool, saved = fill_pool(pages, [(48, 48), (WIDTH, WIDTH)], [(2, 0)] * 3, has_gains=[0, 2])
    slots = [2, -1, 1, 0, 2]
    changes = NormChanges(pool, 1, torch.tensor(slots, dtype=torch.int32, device=device))
    x, residual = torch.randn(2, len(slots), WIDTH).to(pages)
    weight, bias = torch.randn(2, WIDTH).to(pages)

    standardize = F.layer_norm if has_bias else F.rms_norm
    standard = standardize((x + residual).double(), [WIDTH], eps=EPS)
    expected = standard * weight + has_bias * bias
    for row, slot in enumerate(slots):
        if (slot, 1) in saved:
            _, _, gains, offsets = saved[slot, 1]
            expected[row] += standard[row] * (gains - 1) + has_bias * offsets

    for implementation in (kernels, reference):
        own = (residual.clone(), weight, bias if has_bias else None)
        out, total = implementation.add_adapted_norm(x, *own, EPS, changes)
        errors = (out - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < RELATIVE_ERROR[dtype]
        assert total is own[0] and torch.equal(total, x + residual)
