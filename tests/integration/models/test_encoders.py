"""Tiny models with encoders, through the services: adapters, bad input, and a lost worker."""

import re

import grpc
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from octavo import Client, Completion, OctavoError
from octavo_api.wire.limits import MAX_MESSAGE_BYTES
from tests.support.adapters import save_peft
from tests.support.encoders import (
    as_option,
    assert_decoder_match,
    decoder_logprobs,
    random_inputs,
    tiny_encoder_model,
)
from tests.support.programs import start_local_server
from tests.support.rig import start_rig
from tests.support.serving import generate_each, wait_for, wait_until_idle, worker_status

LONG = {"max_tokens": 10, "ignore_eos": True, "logprobs": True}
NUM_T5_IDS = 32100


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """Its vocabulary is padded past its tokenizer's, with the rows that give the largest logits."""
    folder, model = tmp_path_factory.mktemp("t5"), tiny_encoder_model("t5", vocab_size=32128)
    model.shared.weight.data[NUM_T5_IDS:] *= 20
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(folder)
    settings = {"kv_blocks": 512, "max_batch_tokens": 256, "restart_workers": True}
    with start_local_server(folder, **settings) as server, Client(server.address) as client:
        yield model, server, client


@pytest.fixture(scope="module")
def xmod(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("xmod"), tiny_encoder_model("xmod")
    model.save_pretrained(folder)
    with start_local_server(folder) as server, Client(server.address) as client:
        yield model, server, client


@pytest.mark.parametrize("guide", [{}, {"regex": "[a-z ]{200}"}])
def test_padding_ids_are_never_sampled_or_listed(t5, guide):
    model, _, client = t5
    options = LONG | guide | {"temperature": 1.0, "seed": 0, "top_logprobs": 20}
    answer = client.generate([5, 6, 1], **options)
    assert max(i for top in answer.top_logprobs for i in top) < NUM_T5_IDS > max(answer.token_ids)
    assert (
        decoder_logprobs(model, [5, 6, 1], [0], answer.token_ids).argmax(dim=1).min() >= NUM_T5_IDS
    )
    assert not guide or re.fullmatch("[a-z ]+", answer.text)


def test_adapters_on_cross_attention_and_the_encoder_beside_the_base(tmp_path):
    model = tiny_encoder_model("bart")
    model.save_pretrained(tmp_path / "base")
    targets = {
        "cross": r".*encoder_attn\.\w+_proj",
        "all": "all-linear",
        "encoder": r".*encoder\..*fc1",
    }
    models = {None: model} | {
        name: save_peft(tmp_path / name, model, target_modules=own, use_dora=name == "all")
        for name, own in targets.items()
    }
    (source,), prompt = random_inputs(model, [21]), [2, *range(10, 30)]
    with start_local_server(tmp_path / "base", kv_blocks=64) as server:
        with Client(server.address) as client:
            for name in targets:
                client.add_adapter(name, tmp_path / name)
            client.generate(prompt, **LONG, **as_option(source))
        requests = [(prompt, LONG | as_option(source) | {"adapter": name}) for name in models]
        answers = generate_each(server.address, requests)
    for (name, adapted), answer in zip(models.items(), answers, strict=True):
        assert_decoder_match(adapted, source, prompt, answer)
        assert bool(answer.usage.num_cached_encoder_tokens) == (name is None)
        assert name is None or answer.logprobs != pytest.approx(answers[0].logprobs, abs=0.01)


def test_an_adapter_on_an_encoder_only_model(xmod, tmp_path):
    model, server, client = xmod
    adapted = save_peft(tmp_path, model, target_modules=["query", "value", "word_embeddings"])
    client.add_adapter("tuned", tmp_path)
    options = {"encoder_output": True, "language_adapter": "de_DE"}
    requests = [([5, 6, 7], options | {"adapter": name}) for name in ("tuned", None)]
    for own, answer in zip((adapted, model), generate_each(server.address, requests), strict=True):
        expected = own(input_ids=torch.tensor([[5, 6, 7]]), lang_ids=torch.tensor([1]))[0][0]
        np.testing.assert_allclose(answer.encoder_output, expected.detach(), atol=1e-4)
        assert (answer.usage.num_prompt_tokens, answer.usage.num_encoder_tokens) == (0, 3)


ROWS = np.ones((3, 48))
EMBED = {"embedding": True, "language_adapter": 0}


@pytest.mark.parametrize(
    ("name", "prompt", "options", "message"),
    [
        ("t5", [], {}, "prompt: must have 1 to 256 tokens for the encoder"),
        ("t5", [5] * 257, {}, "must have 1 to 256 tokens for the encoder, and has 257"),
        ("t5", [0], {"encoder_prompt": [NUM_T5_IDS]}, "encoder.prompt: ids must be"),
        ("t5", [], {"encoder_prompt": [5]}, "prompt: must have 1 to"),
        ("t5", None, {}, "prompt: one of"),
        ("t5", None, {"encoder_features": ROWS[:, :47]}, "must be rows of 48"),
        ("t5", None, {"encoder_features": ROWS * np.nan}, "must be finite"),
        ("t5", None, {"encoder_features": ROWS[None]}, "must be a matrix"),
        ("t5", [5, 6], {"encoder_output_len": 3}, "output_len: this input's is 2"),
        ("t5", [5, 6], {"cross_attention_mask": [[1, 0, 1]]}, "must be rows of 2 bytes"),
        ("t5", [5, 6], {"cross_attention_mask": [[1, 0], [0, 0]]}, "must attend to something"),
        ("t5", [5], {"embedding": True}, "needs an encoder-only or a decoder-only model"),
        ("t5", [5], {"language_adapter": 0}, "has no language adapters"),
        ("t5", [5], {"position_ids": [3]}, "cannot be used with an encoder"),
        ("t5", [5], {"draft_token_ids": [3]}, "takes none"),
        ("t5", [5], {"truncate": True}, "needs the input as text"),
        ("xmod", [5], {}, "generates nothing"),
        ("xmod", [5], {"embedding": True}, "must be one of: en_XX, de_DE, fr_XX"),
        ("xmod", [5], EMBED | {"language_adapter": 3}, "ids must be from 0 to 2"),
        ("xmod", [5], EMBED | {"temperature": 1.0}, "sampling: has no use"),
        ("xmod", [5], EMBED | {"max_tokens": 4}, "max_tokens: has no use"),
        ("xmod", [5], EMBED | {"logprobs": True}, "output.logprobs: has no use"),
        ("xmod", [5] * 159, EMBED, "must have 1 to 158 tokens"),
    ],
)
def test_bad_input_is_refused_by_name(request, name, prompt, options, message):
    _, server, client = request.getfixturevalue(name)
    with pytest.raises(OctavoError, match=message) as caught:
        client.generate(prompt, **options)
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT
    wait_until_idle(server.address)


def test_a_model_with_no_encoder_refuses_its_fields(plain_client):
    for options in ({"encoder_prompt": [5]}, {"truncate": True}, {"encoder_output": True}):
        with pytest.raises(OctavoError, match="LlamaForCausalLM has no encoder"):
            plain_client.generate([5], **options)
    with pytest.raises(OctavoError, match="gives no embeddings unless"):
        plain_client.embed([5])
    with pytest.raises(OctavoError, match="has no classification head"):
        plain_client.classify([5])


def test_a_long_text_is_cut_only_if_asked(t5):
    _, _, client = t5
    assert client.generate("fold " * 300, truncate=True, **LONG).usage.num_encoder_tokens == 256


def test_an_encoders_output_may_be_larger_than_a_clients_message(tmp_path):
    sizes = {"d_model": 4096, "d_kv": 2, "d_ff": 2, "num_heads": 1, "num_decoder_layers": 1}
    tiny_encoder_model("t5", vocab_size=8, num_layers=1, **sizes).save_pretrained(tmp_path)
    settings = {"kv_blocks": 128, "max_batch_size": 1, "adapters": False}
    with start_local_server(tmp_path, **settings) as server, Client(server.address) as client:
        answer = Completion.join(list(client.stream([5] * 1100, encoder_output=True, max_tokens=1)))
    assert answer.encoder_output.shape == (1100, 4096)
    assert answer.encoder_output.nbytes > MAX_MESSAGE_BYTES


def test_a_stream_outlives_its_worker(t5):
    _, server, client = t5
    options = {"ignore_eos": True, "temperature": 1.0, "seed": 3, "encoder_output": True}
    stream = client.stream([5, 6, 7, 1], **options, request_id="long")
    pieces, first = [next(stream)], server.workers[0]
    first.process.kill()
    wait_for(lambda: server.workers[0] is not first, "another worker")
    # Only this stream's input has been through the new worker's encoder.
    wait_for(lambda: worker_status(server.address).num_encoder_tokens == 4, "its encoder")
    wait_for(lambda: worker_status(server.address).num_new_tokens > 20, "its tokens")
    client.cancel("long")
    answer = Completion.join([*pieces, *stream])
    expected = client.generate([5, 6, 7, 1], **options, max_tokens=len(answer.token_ids))
    assert answer.token_ids == expected.token_ids
    np.testing.assert_array_equal(answer.encoder_output, expected.encoder_output)


def test_padded_steps_of_the_triton_kernels_in_the_interpreter(tmp_path, interpreting_workers):
    model = tiny_encoder_model("flan-t5", num_layers=1, num_decoder_layers=1)
    model.save_pretrained(tmp_path)
    sources = random_inputs(model, (1, 37, 9))
    sizes = {"max_batch_size": 4, "max_batch_tokens": 64, "kv_blocks": 16}
    with start_rig(tmp_path, is_padded=True, adapters=False, **sizes) as rig:
        answers = generate_each(rig.address, [(it, LONG | {"max_tokens": 3}) for it in sources])
    for source, answer in zip(sources, answers, strict=True):
        assert_decoder_match(model, source, [0], answer)
