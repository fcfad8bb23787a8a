import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from octavo_kernels.runtime.tensors import PADDING, SamplingTables

VOCAB = 128_256 if torch.cuda.is_available() else 4500


def sample(
    implementation, logits, settings, num_valid_ids=None, seeds=None, positions=None, scores=None
):
    """One row for each (temperature, top_k, top_p[, min_p]), and a padding row after them."""
    device, count = logits.device, len(settings)
    settings = [(*setting, 0.0)[:4] for setting in settings]
    temperature, top_k, top_p, min_p = torch.tensor(settings, device=device).T.contiguous()
    own = torch.arange(count, dtype=torch.int32, device=device)
    tables = SamplingTables(
        temperature.clone(),
        top_k.int(),
        top_p.clone(),
        min_p.clone(),
        torch.stack((own * 7919, -own), dim=1) if seeds is None else seeds.to(own),
        torch.zeros_like(own) + own.new_tensor(num_valid_ids or logits.shape[1]),
    )
    slots = torch.cat((own, own.new_tensor([PADDING])))
    logits, scores = (x if x is None else torch.cat((x, x[:1])) for x in (logits, scores))
    thresholds = implementation.find_thresholds(logits if scores is None else scores, slots, tables)
    positions = own + 5 if positions is None else positions.to(own)
    token_ids, logprobs = implementation.sample(
        logits, scores, thresholds, slots, positions, tables, None
    )
    return token_ids[:count], logprobs[:count]


def test_kernel_picks_what_pytorch_picks(kernels, reference, device, dtype):
    settings = [
        (0.0, 0, 1.0),
        (1.0, 0, 1.0),
        (1e-5, 0, 1.0),
        (1000.0, 0, 1.0),
        (2.0, 5, 1.0),
        (1.5, 0, 0.3),
        (3.0, 50, 0.6),
        (1.0, 0, 1e-30),
        (1.0, 10**6, 1.0),
        (4.0, 0, 1.0, 0.5),
        (4.0, 40, 0.9, 1.0),
    ] * (20 if device.type == "cuda" else 1)
    logits = 2 * torch.randn(len(settings), VOCAB, device=device, dtype=dtype)
    # Some rows are wholly negative, as GPT-2's are.
    logits[::2] -= 12
    token_ids, logprobs = sample(kernels, logits, settings)
    expected_ids, expected_logprobs = sample(reference, logits, settings)
    assert token_ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(logprobs, expected_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("setting", [(1.0, 6, 1.0), (0.5, 0, 0.9), (0.8, 50, 0.95)])
def test_thresholds_hold_when_the_best_scores_crowd_into_one_lane(
    kernels, reference, device, dtype, setting
):
    logits = torch.randn(2, 5 * 4096, device=device, dtype=dtype)
    logits[0, 7::4096] += 12
    logits[1, :5] += 12
    columns = [torch.tensor([value] * 2, device=device) for value in (*setting, 0.0)]
    slots = torch.arange(2, dtype=torch.int32, device=device)
    columns[1] = columns[1].int()
    tables = SamplingTables(*columns, None, torch.full_like(columns[1], logits.shape[1]))
    ours, theirs = (k.find_thresholds(logits, slots, tables)[:, None] for k in (kernels, reference))
    assert torch.equal(logits.float() >= ours, logits.float() >= theirs)


@pytest.mark.parametrize("name", ["kernels", "reference"])
def test_scores_decide_the_pick_and_logits_its_probability(request, name, device, dtype):
    logits = torch.randn(4, VOCAB, device=device, dtype=dtype)
    scores = torch.full(logits.shape, -torch.inf, device=device)
    scores[0, 4400], scores[1, 5] = -3, 1
    settings = [(0.0, 0, 1.0), (1.0, 50, 0.9), (0.0, 0, 1.0), (1.0, 50, 0.9, 0.1)]
    token_ids, logprobs = sample(request.getfixturevalue(name), logits, settings, scores=scores)
    assert token_ids.tolist() == [4400, 5, 0, 0]
    expected = logits.float().log_softmax(1)[[0, 1], [4400, 5]].tolist()
    assert logprobs.tolist() == pytest.approx([*expected, torch.inf, torch.inf], abs=1e-4)


@pytest.mark.parametrize("name", ["kernels", "reference"])
def test_padding_ids_are_never_picked_and_bad_logits_are_flagged(request, name, device, dtype):
    logits = torch.randn(7, VOCAB, device=device, dtype=dtype)
    logits[:, 4000:] += 20
    logits[3, 17], logits[4, 99], logits[5], logits[6] = torch.nan, torch.inf, torch.nan, torch.nan
    settings = [(0.0, 0, 1.0), (1.0, 0, 1.0), (1.0, 3, 0.9), *[(0.0, 0, 1.0)] * 3, (1.0, 3, 0.9)]
    token_ids, logprobs = sample(request.getfixturevalue(name), logits, settings, 4000)
    assert token_ids[0] == logits[0, :4000].argmax()
    assert logits[2, token_ids[2]] >= logits[2, :4000].topk(3).values[-1]
    assert token_ids.max() < 4000
    assert logprobs.isnan().tolist() == [False] * 3 + [True] * 4
    assert token_ids[3:].tolist() == [0] * 4


@pytest.mark.parametrize("varied", ["seed", "high word of the seed", "position"])
@pytest.mark.parametrize(
    "setting",
    [(1.0, 0, 1.0, 0), (0.7, 8, 1.0, 0), (1.3, 0, 0.8, 0), (2.0, 12, 0.7, 0), (1.2, 0, 0.9, 0.2)],
)
def test_draws_follow_transformers_distribution(kernels, reference, device, setting, varied):
    """The interpreter is too slow for this, so without a GPU it tests the PyTorch version."""
    count, (temperature, top_k, top_p, min_p) = 40_000, setting
    logits = torch.randn(1, 24)
    scores = TemperatureLogitsWarper(temperature)(None, logits)
    scores = TopKLogitsWarper(top_k or 24)(None, scores)
    scores = TopPLogitsWarper(top_p)(None, scores)
    expected = count * MinPLogitsWarper(min_p)(None, scores).softmax(dim=1)[0]
    keys = torch.zeros(count, 3)
    keys[:, ["seed", "high word of the seed", "position"].index(varied)] = torch.arange(count)
    token_ids, _ = sample(
        kernels if device.type == "cuda" else reference,
        logits.to(device).expand(count, -1),
        [setting] * count,
        seeds=keys[:, :2].contiguous(),
        positions=keys[:, 2].contiguous(),
    )
    seen = token_ids.cpu().bincount(minlength=24)
    is_kept = expected > 0
    assert torch.equal(seen > 0, is_kept)
    chi_square = ((seen - expected)[is_kept] ** 2 / expected[is_kept]).sum()
    p_value = torch.special.gammaincc((is_kept.sum() - 1) / 2, chi_square / 2)
    assert p_value > 1e-4


def test_each_row_has_its_own_number_of_valid_ids(kernels, reference, device):
    logits = 10.0 * torch.arange(40, device=device).repeat(3, 1)
    settings = [(0.0, 0, 1.0), (0.0, 0, 1.0), (1.0, 1, 1.0)]
    for implementation in (kernels, reference):
        token_ids = sample(implementation, logits, settings, num_valid_ids=[40, 25, 31])[0]
        assert token_ids.tolist()[:3] == [39, 24, 30]
