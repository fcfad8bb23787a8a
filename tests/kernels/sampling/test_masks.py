import torch


def test_masks_ban_the_tokens_whose_bits_are_clear(kernels, reference, device):
    scores = torch.randn(4, 2500, device=device)
    rows = torch.tensor([3, 1], dtype=torch.int32, device=device)
    masks = torch.randint(-(2**31), 2**31, (2, 79), device=device).int()
    ids = torch.arange(2500, device=device)
    expected = scores.clone()
    expected[rows] = scores[rows].where((masks[:, ids // 32] >> ids % 32) & 1 == 1, -torch.inf)
    for implementation in (kernels, reference):
        own = scores.clone()
        implementation.apply_masks(own, rows, masks)
        assert torch.equal(own, expected)
