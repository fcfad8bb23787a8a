"""Models with encoders on two tensor-parallel ranks, against transformers and peft."""

import numpy as np
import pytest
import torch

from octavo import Client
from tests.support.adapters import save_peft
from tests.support.encoders import (
    as_option,
    assert_decoder_match,
    random_inputs,
    tiny_encoder_model,
)
from tests.support.forked import forked_server
from tests.support.serving import generate_each

SMALL = {"tp": 2, "tokens_per_block": 4, "kv_blocks": 16, "max_batch_tokens": 32}
SMALL |= {"max_batch_size": 4}
LONG = {"max_tokens": 14, "ignore_eos": True, "logprobs": True}
EVEN_HEADS = {"decoder_attention_heads": 4}


@pytest.mark.parametrize(
    ("kind", "overrides", "modules"),
    [
        ("flan-t5", {}, ["q", "k", "v", "o", "wi_0", "wo"]),
        ("bart", EVEN_HEADS, ["q_proj", "v_proj", "out_proj", "fc1"]),
        ("whisper", EVEN_HEADS, ["k_proj", "fc2"]),
    ],
)
def test_an_encoder_decoder_with_an_adapter_in_a_crowded_pool(tmp_path, kind, overrides, modules):
    model = tiny_encoder_model(kind, **overrides)
    model.save_pretrained(tmp_path / "base")
    models = {None: model, "tuned": save_peft(tmp_path / "tuned", model, target_modules=modules)}
    start = [model.config.decoder_start_token_id]
    prompts = [start + list(range(10, 10 + n)) for n in (8, 3, 34, 8)]
    sources = random_inputs(model, (1, 17, 20, 9))
    cases = list(zip(prompts, sources, [*models] * 2, strict=True))
    with forked_server(tmp_path / "base", SMALL) as address, Client(address) as client:
        client.add_adapter("tuned", tmp_path / "tuned")
        requests = [
            (prompt, LONG | as_option(it) | {"adapter": name}) for prompt, it, name in cases
        ]
        answers = generate_each(address, requests)
    for (prompt, source, name), answer in zip(cases, answers, strict=True):
        assert_decoder_match(models[name], source, prompt, answer)


def test_an_encoder_only_model(tmp_path):
    model = tiny_encoder_model("bert", num_attention_heads=4)
    model.save_pretrained(tmp_path)
    sources, options = random_inputs(model, (1, 17, 32)), {"encoder_output": True}
    with forked_server(tmp_path, SMALL) as address:
        answers = generate_each(address, [(source, options) for source in sources])
    for source, answer in zip(sources, answers, strict=True):
        expected = model(torch.tensor([source])).last_hidden_state[0].detach()
        np.testing.assert_allclose(answer.encoder_output, expected, atol=1e-4)
