import pytest
import torch

from tests.support.kernels import launchers, references


@pytest.mark.parametrize("versions", [launchers, references])
def test_copies_of_any_size_and_alignment_touch_only_their_targets(versions):
    device = "cuda" if versions is launchers and torch.cuda.is_available() else "cpu"
    source = torch.randint(1, 256, (120_000,), dtype=torch.uint8, device=device)
    target, expected = torch.zeros_like(source), torch.zeros_like(source)
    runs = [(0, 64, 70_000), (70_016, 8, 8), (70_101, 3, 33_001), (110_000, 0, 0), (110_008, 0, 5)]
    for to, at, size in runs:
        expected[to : to + size] = source[at : at + size]
    copies = torch.tensor(runs) + torch.tensor([target.data_ptr(), source.data_ptr(), 0])
    versions().copy_memory(copies.to(device), 70_000)
    assert torch.equal(target, expected)
