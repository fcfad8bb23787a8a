"""vLLM's routes and request fields, and the rest of gRPC's options, over HTTP."""

import json
import shutil
from importlib.metadata import version

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo.gateway.routes import PROBES, ROUTES
from tests.support.adapters import save_peft
from tests.support.http import events, fetch, sent
from tests.support.programs import OCTAVO, Program, free_port, run_octavo

TEXT = "The capital of France is"
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


@pytest.fixture(scope="module")
def model(chat_model):
    return AutoModelForCausalLM.from_pretrained(chat_model)


def post(url, route, body, headers=None):
    status, data = fetch(url, route, body, headers)
    assert status == 200, data
    return json.loads(data)


@pytest.fixture
def complete(chat_server):
    def complete(route="/v1/completions", **fields):
        body = {"max_tokens": 6, "temperature": 0, "return_token_ids": True}
        body |= {} if "messages" in fields else {"prompt": TEXT}
        return post(chat_server.url, route, body | fields)

    return complete


def generated(model, token_ids, count, **options):
    rows = model.generate(torch.tensor([token_ids]), max_new_tokens=count, **options)
    return rows[:, len(token_ids) :].tolist()


def test_tokenize_and_detokenize_agree_with_transformers(chat_server, tokenizer):
    def tokens(**body):
        return post(chat_server.url, "/tokenize", body)["tokens"]

    def templated(**options):
        return tokenizer.apply_chat_template(CHAT, return_dict=False, **options)

    ids = tokenizer.encode(text := "Café 世界<|im_end|>")
    assert post(chat_server.url, "/tokenize", {"prompt": text, "return_token_strs": True}) == {
        "count": len(ids),
        "max_model_len": 65536,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert post(chat_server.url, "/detokenize", {"tokens": ids}) == {
        "prompt": tokenizer.decode(ids)
    }
    assert tokens(prompt=text, add_special_tokens=False) == ids[1:]
    assert tokens(prompt="", add_special_tokens=False) == []
    assert tokens(messages=CHAT) == templated(add_generation_prompt=True)
    assert tokens(messages=CHAT, add_generation_prompt=False) == templated()
    assert tokens(messages=CHAT, add_special_tokens=True) == ids[:1] + tokens(messages=CHAT)


@pytest.mark.parametrize(
    ("route", "body", "status", "param"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
        ("/detokenize", {"tokens": [1 << 30] * 20_000}, 400, "tokens"),
        ("/detokenize", {"tokens": [1], "model": "other"}, 404, "model"),
        *(
            ("/v1/completions", {"prompt": "a", name: value, **others}, 400, name)
            for name, value, others in [
                ("allowed_token_ids", [], {}),
                ("allowed_token_ids", [1 << 30], {}),
                ("bad_words", [""], {}),
                ("bad_words", ["a"] * 513, {}),
                ("truncate_prompt_tokens", 0, {}),
                ("prompt_logprobs", 1, {"stream": True}),
                ("prompt_logprobs", -1, {}),
                ("length_penalty", 2, {}),
                ("top_p", 0.5, {"use_beam_search": True}),
                ("pin_ms", 1000, {"use_beam_search": True}),
            ]
        ),
    ],
)
def test_a_bad_value_is_refused_by_name(chat_server, route, body, status, param):
    found, data = fetch(chat_server.url, route, body)
    assert (found, json.loads(data)["error"]["param"]) == (status, param)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_agrees_with_transformers(complete, chat_model, side):
    tokenizer = AutoTokenizer.from_pretrained(chat_model, truncation_side=side)
    fields = {"truncate_prompt_tokens": 3, "truncation_side": side}
    choice = complete(echo=True, max_tokens=0, **fields)["choices"][0]
    assert choice["prompt_token_ids"] == tokenizer.encode(TEXT, truncation=True, max_length=3)
    assert choice["text"] == tokenizer.decode(choice["prompt_token_ids"][1:])
    ids = complete(prompt=[5, 6, 7, 8], **fields)["choices"][0]["prompt_token_ids"]
    assert ids == ([6, 7, 8] if side == "left" else [5, 6, 7])


def test_truncation_to_minus_one_leaves_room_for_the_output(chat_server):
    body = {"prompt": TEXT, "truncate_prompt_tokens": -1, "max_tokens": 65536 - 4}
    assert post(chat_server.url, "/tokenize", body)["count"] == 4


def test_prompt_logprobs_agree_with_transformers(complete, model, tokenizer):
    chat = complete("/v1/chat/completions", messages=CHAT, prompt_logprobs=2, logprobs=True)
    assert chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"] == []
    for holder in (chat, complete(prompt_logprobs=2)["choices"][0]):
        ids, (first, *rows) = holder["prompt_token_ids"], holder["prompt_logprobs"]
        assert first is None
        expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        for token_id, row, scores in zip(ids[1:], rows, expected, strict=True):
            best = scores.topk(2).indices.tolist()
            assert set(map(int, row)) == {token_id, *best}
            assert [row[str(i)]["rank"] for i in best] == [1, 2]
            assert row[str(token_id)]["decoded_token"] == tokenizer.decode([token_id])
            for key, entry in row.items():
                assert entry["logprob"] == pytest.approx(scores[int(key)].item(), abs=1e-4)


def test_beams_agree_with_transformers_whole_and_streamed(complete, chat_server, model, tokenizer):
    expected = generated(model, tokenizer.encode(TEXT), 6, num_beams=3, num_return_sequences=3)
    answer = complete(use_beam_search=True, n=3)
    assert [choice["token_ids"] for choice in answer["choices"]] == expected
    assert answer["usage"]["completion_tokens"] == 18
    body = {"prompt": TEXT, "max_tokens": 6, "beam_width": 3, "stream": True}
    chunks = events(fetch(chat_server.url, "/v1/completions", body)[1])
    assert [it["choices"][0]["text"] for it in chunks] == [tokenizer.decode(expected[0])]


def test_allowed_ids_and_bad_words_agree_with_transformers(complete, model, tokenizer):
    ids, allowed = tokenizer.encode(TEXT), [500, 600, 700, 600]
    expected = generated(model, ids, 6, prefix_allowed_tokens_fn=lambda *_: allowed)
    assert [complete(allowed_token_ids=allowed)["choices"][0]["token_ids"]] == expected
    # Only the word's spellings, with and without a space, and one other token are left to pick.
    spellings = [tokenizer.encode(it, add_special_tokens=False)[0] for it in ("cat", " cat")]
    fields = {"allowed_token_ids": [*spellings, 500], "logit_bias": {"500": -100}}
    assert 500 not in complete(**fields)["choices"][0]["token_ids"]
    assert complete(bad_words=["cat"], **fields)["choices"][0]["token_ids"] == [500] * 6


def test_allowed_ids_hold_while_drafts_are_verified(chat_client):
    options = {"max_tokens": 8, "allowed_token_ids": [500], "draft_token_ids": [500, 500, 600]}
    assert chat_client.generate(TEXT, **options).token_ids == [500] * 3


def test_special_tokens_and_stops_can_stay_in_the_text(complete, tokenizer):
    def text(token, **fields):
        forced = [tokenizer.convert_tokens_to_ids(token)]
        return complete(allowed_token_ids=forced, max_tokens=2, **fields)["choices"][0]["text"]

    shown, included = {"skip_special_tokens": False}, {"include_stop_str_in_output": True}
    assert (text("<repo_name>"), text("<repo_name>", **shown)) == ("", "<repo_name>" * 2)
    assert (text("cat", stop="tc"), text("cat", stop="tc", **included)) == ("ca", "catc")
    end = tokenizer.eos_token
    assert (text(end, **shown), text(end, **included), text(end, **shown, **included)) == (
        "",
        "",
        end,
    )


def test_every_protocol_takes_the_fields(chat_server, tokenizer):
    fields = {"allowed_token_ids": [tokenizer.convert_tokens_to_ids("cat")], "messages": CHAT}
    fields |= {"truncate_prompt_tokens": 5}
    message = post(chat_server.url, "/v1/messages", fields | {"max_tokens": 2})
    assert message["content"][0]["text"] == "catcat"
    fields |= {"input": fields.pop("messages"), "max_output_tokens": 2}
    response = post(chat_server.url, "/v1/responses", fields)
    assert response["output"][0]["content"][0]["text"] == "catcat"
    assert response["usage"]["input_tokens"] == 5


def test_tokens_can_be_spelt_as_ids(complete):
    choice = complete(logprobs=1, return_tokens_as_token_ids=True)["choices"][0]
    names = [f"token_id:{token_id}" for token_id in choice["token_ids"]]
    assert choice["logprobs"]["tokens"] == names
    assert [list(top) for top in choice["logprobs"]["top_logprobs"]] == [[it] for it in names]


def test_a_chat_echoes_only_the_assistants_own_message(complete):
    def content(**fields):
        return complete("/v1/chat/completions", **fields)["choices"][0]["message"]["content"]

    begun = {"messages": [*CHAT, {"role": "assistant", "content": "Well,"}]}
    begun |= {"continue_final_message": True}
    assert content(echo=True, **begun) == "Well," + content(**begun)
    assert content(echo=True, messages=CHAT) == content(messages=CHAT)


def test_a_pin_lasts_until_its_own_tenant_ends_it(complete, chat_server):
    def unpin(pin, **headers):
        with sent(chat_server.url, f"/v1/pins/{pin['id']}", None, headers, method="DELETE") as call:
            return call.getresponse().status

    retention = {
        "retention_ranges": [{"end": 16, "priority": 80}],
        "decode_retention": {"priority": 0},
    }
    (pin,) = complete(prompt=list(range(5, 45)), pin_ms=60_000, **retention)["pins"]
    assert pin["num_blocks"] >= 2
    assert [unpin(pin, **{"X-Octavo-Tenant": "other"}), unpin(pin), unpin(pin)] == [404, 200, 404]
    body = {"prompt": list(range(5, 45)), "max_tokens": 1, "pin_ms": 60_000, "stream": True}
    (pin,) = events(fetch(chat_server.url, "/v1/completions", body)[1])[-1]["pins"]
    assert unpin(pin) == 200


def test_the_gateway_describes_itself(chat_server):
    assert post(chat_server.url, "/version", None) == {"version": version("octavo")}
    assert run_octavo("--version").stdout == f"octavo {version('octavo')}\n"
    document = post(chat_server.url, "/openapi.json", None)
    assert sum(map(len, document["paths"].values())) == len(ROUTES) + len(PROBES)
    content = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]
    schema = content["application/json"]["schema"] | {"components": document["components"]}
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid({"messages": CHAT, "stop": "a", "tool_choice": "auto"})
    assert not validator.is_valid({"messages": CHAT, "n": 0})


def test_a_vllm_launch_line_serves_with_the_models_defaults(chat_model, model, complete, tmp_path):
    folder, port = shutil.copytree(chat_model, tmp_path / "model"), free_port()
    config = {"do_sample": True, "temperature": 0.6, "top_k": 20, "max_new_tokens": 4096}
    (folder / "generation_config.json").write_text(json.dumps(config))
    (template := tmp_path / "chat.jinja").write_text("{{ greeting }}{{ messages[0].content }}")
    save_peft(tmp_path / "adapter", model)
    line = (
        *("vllm", "serve", folder, "--port", port, "--max_model_len=16", "--trust-remote-code"),
        *("--override-generation-config.top_p", 0.5, "--chat-template", template),
        *("--default-chat-template-kwargs", '{"greeting": "Hi. "}', "--enable-lora"),
        *("--lora-modules", f"tuned={tmp_path / 'adapter'}", "--device", "cpu"),
        *("--num-gpu-blocks-override", "1k"),
    )
    url, key = f"http://127.0.0.1:{port}", {"Authorization": "Bearer token-abc123"}

    def answer(**fields):
        body = {"prompt": TEXT, "seed": 1, "return_token_ids": True}
        return post(url, "/v1/completions", body | fields, key)["choices"][0]["token_ids"]

    def expected(**fields):
        return complete(seed=1, max_tokens=10, **fields)["choices"][0]["token_ids"]

    def prompt(**fields):
        tokens = post(url, "/tokenize", {"messages": CHAT, **fields}, key)["tokens"]
        return post(url, "/detokenize", {"tokens": tokens}, key)["prompt"]

    with Program(*OCTAVO, *line, VLLM_API_KEY="token-abc123") as program:
        program.wait_for_line("Press Ctrl-C")
        assert f"octavo serve {folder} --http-port {port} --max-model-len 16 " in program.output
        assert '"temperature": 0.6' in program.wait_for_line("sampling defaults: ")
        assert "abc123" not in program.output
        for route in ("/version", "/openapi.json", "/tokenize", "/detokenize"):
            assert fetch(url, route, {} if "token" in route else None)[0] == 401
        assert answer() == expected(temperature=0.6, top_k=20, top_p=0.5)
        assert answer(top_k=-1, top_p=1, temperature=1) == expected(temperature=1)
        assert answer(use_beam_search=True) == expected(use_beam_search=True)
        assert answer(model="tuned") != answer()
        response = post(url, "/v1/responses", {"input": "Hello", "top_p": 0.75}, key)
        assert (response["temperature"], response["top_p"]) == (0.6, 0.75)
        assert (prompt(), prompt(chat_template_kwargs={"greeting": ""})) == ("Hi. Hello", "Hello")
        program.process.terminate()
        program.wait()
