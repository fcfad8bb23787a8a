"""The bfloat16 check, with graphs on, for classification heads and the adapters that bring them."""

import numpy as np
import pytest
import torch

from octavo import Client
from tests.support.adapters import save_peft
from tests.support.classifiers import logits_of, tiny_classifier
from tests.support.encoders import random_inputs
from tests.support.gpu import DEVICE, serve
from tests.support.parity import with_bfloat16_copy

pytestmark = pytest.mark.gpu

_ENCODER = {"hidden_size": 384, "num_attention_heads": 6, "max_position_embeddings": 514}
SIZES = {
    "modernbert": _ENCODER | {"spread": 0.03, "local_attention": 128},
    "mpnet": _ENCODER | {"spread": 0.03},
    "llama": {"head_dim": 64, "pad_token_id": 0},
}
LENGTHS = (1, 5, 16, 17, 33, 150, 400, 512) * 4


@pytest.mark.parametrize("kind", SIZES)
def test_a_head_and_an_adapters_head(kind, tmp_path, capfd):
    model = tiny_classifier(kind, num_labels=5, **SIZES[kind])
    # Only the weights are rounded. RoPE's frequencies are buffers, which no checkpoint holds.
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    model.save_pretrained(tmp_path / "base")
    options = {"task_type": "SEQ_CLS", "target_modules": "all-linear", "dtype": torch.bfloat16}
    adapted = save_peft(tmp_path / "tuned", model, **options)
    sources = random_inputs(model, LENGTHS)
    settings = {"max_batch_size": 16, "max_batch_tokens": 1024, "kv_blocks": 1024}
    with serve(tmp_path / "base", capfd, **settings) as address, Client(address) as client:
        client.add_adapter("tuned", tmp_path / "tuned")
        answers = [client.classify(sources, adapter=it, raw_scores=True) for it in (None, "tuned")]
    for own, results in zip((model, adapted), answers, strict=True):
        exact, rounded = (
            logits_of(it.to(DEVICE), sources).float().cpu().numpy()
            for it in with_bfloat16_copy(own)
        )
        our_error = np.abs([it.scores for it in results] - exact).mean()
        their_error = np.abs(rounded - exact).mean()
        print(f"{kind}: mean error {our_error:.4f}, transformers' {their_error:.4f}")
        assert our_error <= 2 * their_error
