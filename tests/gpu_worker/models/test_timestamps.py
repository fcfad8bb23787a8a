"""Whisper's timestamp rules, against transformers' processors."""

import pytest
import torch
from transformers import (
    GenerationConfig,
    SuppressTokensLogitsProcessor,
    WhisperTimeStampLogitsProcessor,
)

from gpu_worker.loading.config import Config
from gpu_worker.models.whisper_timestamps import Timestamps
from octavo_api.runtime.process import StartupError

VOCAB_SIZE, END_ID, START_ID, NO_TIMES_ID = 200, 20, 21, 25
RULES = {"eos_token_id": END_ID, "decoder_start_token_id": START_ID}
RULES |= {"no_timestamps_token_id": NO_TIMES_ID, "suppress_tokens": [3, 7, 21, 22, 23, 24]}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("latest_start", [None, 0, 5])
@pytest.mark.parametrize("prompt", [[START_ID], [24, 5, 6, START_ID, 22, 23]])
def test_scores_are_transformers_along_sampled_outputs(prompt, latest_start, device):
    rules = RULES | {"max_initial_timestamp_index": latest_start}
    ours = Timestamps(Config(rules), VOCAB_SIZE)
    ban = SuppressTokensLogitsProcessor(rules["suppress_tokens"])
    theirs = WhisperTimeStampLogitsProcessor(GenerationConfig(**rules), len(prompt))
    endings, rows = set(), []
    for _ in range(10):
        ids = list(prompt)
        while ids[-1] != END_ID and len(ids) < 30:
            # Early times are the likelier, so that an output has several.
            logits = 2 * torch.randn(1, VOCAB_SIZE) - (torch.arange(VOCAB_SIZE) - 30).relu() / 8
            expected = theirs(torch.tensor([ids]), ban(None, logits))
            rows.append((logits.to(device)[None], [ids[:]], expected))
            ids.append(int(expected.softmax(1).multinomial(1)))
            endings.add(tuple(i > NO_TIMES_ID for i in ids[-2:]))
    assert len(endings) == 4
    logits, token_ids, expected = map(list, zip(*rows, strict=True))
    ours([1] * len(rows), logits, token_ids, None, None)
    assert torch.equal(torch.cat(logits)[:, 0].cpu(), torch.cat(expected))


@pytest.mark.parametrize("change", [{"suppress_tokens": "-1"}, {"max_initial_timestamp_index": -1}])
def test_a_bad_rule_is_refused_by_name(change):
    with pytest.raises(StartupError, match=min(change)):
        Timestamps(Config(RULES | change), VOCAB_SIZE)
