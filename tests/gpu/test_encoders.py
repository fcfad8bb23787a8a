"""The bfloat16 check, with graphs on, for the models that have an encoder."""

import copy

import numpy as np
import pytest
import torch

from octavo import Client
from tests.support import parity
from tests.support.adapters import save_peft
from tests.support.encoders import as_option, decoder_logprobs, random_inputs, tiny_encoder_model
from tests.support.gpu import DEVICE, serve
from tests.support.serving import generate_each, worker_status

pytestmark = pytest.mark.gpu

_T5 = {"d_model": 512, "d_kv": 64, "num_heads": 8, "d_ff": 1024, "vocab_size": 2048}
_BART = {"d_model": 512, "encoder_attention_heads": 8, "decoder_attention_heads": 8}
_BART |= {"encoder_ffn_dim": 1024, "decoder_ffn_dim": 1024, "vocab_size": 2048}
_BERT = {"hidden_size": 384, "num_attention_heads": 12, "max_position_embeddings": 514}
SIZES = {
    "t5": _T5,
    "flan-t5": _T5,
    "bart": _BART,
    "whisper": _BART | {"max_source_positions": 1500, "num_mel_bins": 80},
    "bert": _BERT,
    "xmod": _BERT,
}
LENGTHS = (1, 5, 16, 17, 33, 150, 400, 512)
SETTINGS = {"max_batch_size": 16, "peft_device_cache_percent": 0.001}


def save(kind, folder):
    """Returns the model in float32, with weights that bfloat16 holds exactly."""
    model = tiny_encoder_model(kind, 0.03, **SIZES[kind]).bfloat16().float()
    model.save_pretrained(folder)
    return model


def both_precisions(model):
    return [copy.deepcopy(model).to(DEVICE, dtype) for dtype in (torch.float32, torch.bfloat16)]


@pytest.mark.parametrize(
    "kind", ["t5", pytest.param("flan-t5", marks=pytest.mark.gpu_check), "bart", "whisper"]
)
def test_an_encoder_decoder(kind, tmp_path, capfd):
    model = save(kind, tmp_path / "base")
    adapted = save_peft(tmp_path / "adapter", model, target_modules="all-linear")
    start = [model.config.decoder_start_token_id]
    prompts = [start + list(range(10, 10 + n)) for n in (0, 0, 3, 70, 0, 16, 200, 0)]
    inputs = list(zip(random_inputs(model, LENGTHS), prompts, strict=True))
    cases = {
        "batch": (model, {"tenant": "a"}),
        "cached": (model, {"tenant": "a"}),
        "adapter": (adapted, {"adapter": "tuned"}),
        "masked": (model, {}),
    }
    answers = {}
    with serve(tmp_path / "base", capfd, kv_blocks=1024, **SETTINGS) as address:
        with Client(address) as client:
            client.add_adapter("tuned", tmp_path / "adapter")
        for case, (_, options) in cases.items():
            requests = [(p, parity.OPTIONS | options | as_option(source)) for source, p in inputs]
            for (source, _), (_, own) in zip(inputs, requests, strict=True):
                if case == "masked":
                    own["cross_attention_mask"] = np.ones(
                        (1, 1500 if kind == "whisper" else len(source))
                    )
            answers[case] = generate_each(address, requests)
        assert worker_status(address).cross_kv_cache.reused_blocks

    def score(model, pair, output):
        return decoder_logprobs(model, *pair, output)

    for case, (own, _) in cases.items():
        models = both_precisions(own)
        parity.assert_within_bound(models, f"{kind} {case}", inputs, answers[case], score)


@pytest.mark.parametrize("kind", [pytest.param("bert", marks=pytest.mark.gpu_check), "xmod"])
def test_an_encoder_alone(kind, tmp_path, capfd):
    model = save(kind, tmp_path)
    sources, options = random_inputs(model, LENGTHS), {"encoder_output": True, "embedding": True}
    languages = [i % 3 if kind == "xmod" else None for i in range(len(sources))]
    requests = [
        (s, options | {"language_adapter": n}) for s, n in zip(sources, languages, strict=True)
    ]
    with serve(tmp_path, capfd, **SETTINGS) as address:
        answers = generate_each(address, requests)
        answers[0] = generate_each(address, requests[:1])[0]
    ours, theirs, models = [], [], both_precisions(model)
    for source, language, answer in zip(sources, languages, answers, strict=True):
        extra = {} if language is None else {"lang_ids": torch.tensor([language]).to(DEVICE)}
        with torch.inference_mode():
            exact, rounded = (
                it(torch.tensor([source]).to(DEVICE), **extra)[0][0].float().cpu() for it in models
            )
        ours.append((torch.tensor(answer.encoder_output) - exact).abs())
        theirs.append((rounded - exact).abs())
        np.testing.assert_allclose(answer.embedding, answer.encoder_output.mean(axis=0), atol=1e-4)
    our_error, their_error = torch.cat(ours).mean(), torch.cat(theirs).mean()
    print(f"{kind}: mean error {our_error:.4f}, transformers' {their_error:.4f}")
    assert our_error <= 2 * their_error
