"""Adapters and their versions through the gateway, as SDKs, browsers and the command use them."""

import httpx2
import pytest
from transformers import AutoModelForCausalLM

from octavo.executor import ContextPhaseParams
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.v1.request_pb2 import GenerateRequest
from tests.support.http import openai_client, sent
from tests.support.programs import assert_clear_error, run_octavo
from tests.support.served_adapters import OPTIONS, PROMPT, listed, make_sample


@pytest.fixture(scope="module")
def samples(chat_model, tmp_path_factory):
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    return [make_sample(tmp_path_factory.mktemp("version"), model, seed) for seed in range(2)]


@pytest.fixture
def http(chat_server, chat_client):
    with httpx2.Client(base_url=f"{chat_server.url}/v1", trust_env=False, timeout=60) as client:
        yield client
    for name in listed(chat_client):
        if name.startswith("web"):
            chat_client.remove_adapter(name)


def parts(sample, folder="", extra=None):
    files = sample.files | (extra or {})
    return [("files", (folder + name, data)) for name, data in files.items()]


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


def test_ship_split_promote_and_roll_back(http, chat_server, chat_client, samples):
    def fingerprint(model, **options):
        with openai_client(chat_server.url) as sdk:
            answer = sdk.completions.create(model=model, prompt=PROMPT, max_tokens=1, **options)
        return answer.system_fingerprint

    path = "/adapters/web/v1"
    first = ok(http.put(path, files=parts(samples[0])))["digest"]
    assert fingerprint("web/v1") == first
    form = {"name": "web/v1", "canary_percent": "0"}
    second = ok(http.post("/adapters", data=form, files=parts(samples[1])))["canary_digest"]
    assert (fingerprint("web/v1"), fingerprint(f"web/v1@{second[:6]}")) == (first, second)
    samples[1].assert_served_as(chat_client, f"web/v1@{second}")
    ok(http.get(f"/models/web/v1@{second[:6]}"))

    card = ok(http.post(f"{path}/split", json={"percent": 50}))
    versions = [(it["digest"], it["percent"], it["num_requests"]) for it in card["versions"]]
    assert versions == [(second, 50, 2), (first, 50, 2)]
    assert card["versions"][0]["residency"][0]["is_on_device"]
    ids = [str(index) for index in range(12)]
    chosen = [fingerprint("web/v1", extra_headers={"X-Octavo-Conversation": it}) for it in ids]
    assert [fingerprint("web/v1", extra_body={"conversation_id": it}) for it in ids] == chosen
    again = (
        chat_client.generate([7], adapter="web/v1", conversation_id=it, max_tokens=1) for it in ids
    )
    assert [it.adapter_digest for it in again] == chosen and set(chosen) == {first, second}

    assert ok(http.post(f"{path}/promote"))["digest"] == fingerprint("web/v1") == second
    assert ok(http.post(f"{path}/rollback"))["digest"] == fingerprint("web/v1") == first
    assert ok(http.post(f"{path}/rollback", json={"to": second[:5]}))["digest"] == second
    for bad in ({"json": {"digest": first}}, {"json": {"to": ""}}, {"params": {"to": first}}):
        assert http.post(f"{path}/rollback", **bad).status_code == 400
    assert ok(http.get(path))["digest"] == second
    assert ok(http.delete(path))["deleted"]
    assert [http.request(it, path).status_code for it in ("GET", "DELETE")] == [404, 404]


def test_the_prompts_of_one_answer_get_one_version(http, chat_client, samples):
    chat_client.add_adapter("web", samples[0].folder)
    chat_client.add_adapter("web", samples[1].folder, canary_percent=50)
    body = {"prompt": [[i] for i in range(5, 25)], "max_tokens": 1, "temperature": 0, "logprobs": 0}
    split = ok(http.post("/completions", json=body | {"model": "web"}))
    model = f"web@{split['system_fingerprint']}"
    pinned = ok(http.post("/completions", json=body | {"model": model}))
    scores = [[c["logprobs"]["token_logprobs"][0] for c in it["choices"]] for it in (split, pinned)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_each_side_of_a_split_keeps_its_conversations_and_its_chat_template(http, samples):
    def chat(*turns):
        messages = [
            {"role": ("user", "assistant")[i % 2], "content": it} for i, it in enumerate(turns)
        ]
        answer = ok(
            http.post(
                "/chat/completions", json={"model": "web", "messages": messages, "max_tokens": 1}
            )
        )
        return answer["system_fingerprint"], answer["usage"]["prompt_tokens"]

    template = b"{% for it in messages %}{{ it.content }}{% endfor %}"
    for suffix, options in ((b"", {}), (b" b c", {"canary_percent": 50})):
        files = parts(samples[0], extra={"chat_template.jinja": template + suffix})
        card = ok(http.put("/adapters/web", params=options, files=files))
    openings = [f"Question {index}" for index in range(10)]
    answers = [chat(opening) for opening in openings]
    count = min(num_tokens for _, num_tokens in answers)
    assert set(answers) == {(card["digest"], count), (card["canary_digest"], count + 2)}
    later = [chat(opening, "An answer", "More") for opening in openings]
    assert [digest for digest, _ in later] == [digest for digest, _ in answers]


def test_a_stream_resumes_on_its_version_after_a_rollback(http, chat_server, chat_client, samples):
    for sample in samples:
        chat_client.add_adapter("web", sample.folder)
    request = GenerateRequest(
        prompt={"token_ids": {"ids": PROMPT}}, lora={"name": "web"}, max_tokens=4
    )
    with open_channel(chat_server.address, Credentials()) as channel:
        whole = ExecutorStub(channel).Generate(request)
        token_ids = whole.outputs[0].token_ids
        request.resume.origin.CopyFrom(whole.origin)
        request.resume.sequences.add(token_ids=token_ids[:1])
        chat_client.rollback_adapter("web")
        rest = ExecutorStub(channel).Generate(request)
    assert (rest.origin, rest.outputs[0].token_ids) == (whole.origin, token_ids[1:])


def test_a_decode_keeps_the_version_of_its_prefill(http, chat_client, samples):
    chat_client.add_adapter("web", samples[0].folder)
    prefill = chat_client.generate(PROMPT, adapter="web", request_type="context_only", **OPTIONS)
    chat_client.add_adapter("web", samples[1].folder)
    params = ContextPhaseParams.from_proto(prefill.context_phase_params).to_proto()
    samples[0].assert_served_as(
        chat_client, "web", request_type="generation_only", context_phase_params=params
    )


def test_a_browser_sends_a_trainers_whole_folder(http, chat_client, samples):
    # The optimizer's state alone is past the limit on the bodies of other routes.
    junk = {"README.md": b"#", ".DS_Store": b"", "optimizer.pt": bytes(9 << 20)}
    files = parts(samples[1], "run/checkpoint-5/") + parts(samples[0], "run/", junk)
    files.append(("files", ("run/owners.toml", b'\xef\xbb\xbftenants = ["red"]\r\n')))
    card = ok(http.post("/adapters", data={"name": "web"}, files=files))
    assert card["tenants"] == ["red"]
    assert card["digest"] == chat_client.add_adapter("web2", samples[0].folder).digest


def test_bad_uploads_are_refused_by_their_cause_and_register_nothing(
    http, chat_server, chat_client, samples
):
    good, (config, _) = parts(samples[0]), samples[0].files.items()
    large = [("f", ("adapter_model.safetensors", bytes(24 << 20)))]
    for phrase, options in {
        "must come before": {"files": [*good, ("tenant", (None, "red"))]},
        "not blank": {"data": {"tenant": ""}, "files": good},
        "'tennant' is unknown": {"data": {"tennant": "red"}, "files": good},
        "given twice": {"files": good + parts(samples[1])},
        "more than one folder": {"files": [parts(samples[0], "a/")[0], parts(samples[1], "b/")[1]]},
        "not in a subfolder": {"files": parts(samples[0], "run/checkpoint-5/")},
        "pickles": {"files": [("f", config), ("f", ("adapter_model.bin", b"x"))]},
        "multipart/form-data": {"json": {}},
        "not 200": {"params": {"canary_percent": 200}, "files": large},
    }.items():
        status, message = refusal(http.put("/adapters/web", **options))
        assert status in (400, 415) and phrase in message
    request = http.build_request(
        "POST", "/adapters?name=web", files=[*good, ("f", ("x", b"x" * 99))]
    )
    headers = {"Content-Type": request.headers["Content-Type"]}
    with sent(chat_server.url, "/v1/adapters?name=web", request.read()[:-80], headers) as link:
        assert link.getresponse().status == 400
    assert "web" not in listed(chat_client)


def test_the_list_has_pages_and_a_named_tenant_without_a_key_only_reads(http, samples):
    for name, tenant in (("web1", "red"), ("web2", "blue"), ("web3", "red")):
        ok(http.put(f"/adapters/{name}", data={"tenant": tenant}, files=parts(samples[0])))
    page = ok(http.get("/adapters", params={"after": "web1", "limit": 1}))
    assert ([it["name"] for it in page["data"]], page["has_more"]) == (["web2"], True)
    red = {"X-Octavo-Tenant": "red"}
    names = [it["name"] for it in ok(http.get("/adapters", headers=red))["data"]]
    assert [name for name in names if name.startswith("web")] == ["web1", "web3"]
    assert "admin" in ok(http.get("/whoami"))["rights"]
    assert "manage_adapters" not in ok(http.get("/whoami", headers=red))["rights"]
    assert "--keyless-adapter-changes" in refusal(http.delete("/adapters/web1", headers=red))[1]
    load = {"lora_name": "web", "lora_path": str(samples[0].folder)}
    assert "no --adapter-dir" in refusal(http.post("/load_lora_adapter", json=load))[1]


def test_the_command_takes_a_url(http, chat_server, chat_client, samples):
    def run(*arguments):
        result = run_octavo("adapter", *arguments, OCTAVO_SERVER=f"{chat_server.url}/v1")
        assert result.returncode == 0, result.stderr
        return result.stdout

    first = chat_client.add_adapter("web/a@b", samples[0].folder).digest[:12]
    added = run("add", "web/a@b", samples[1].folder, "--canary", 5)
    second = chat_client.get_adapter("web/a@b").canary_digest[:12]
    assert f"{first} (95%) and its canary {second} (5%)" in added
    _, newest, oldest = run("history", "web/a@b").splitlines()
    assert newest.split()[:3] == [second, "canary,", "5%"] and "HTTP client" in newest
    assert oldest.split()[:3] == [first, "current,", "95%"]
    assert run("rollback", "web/a@b", "--to", second[:6]) == f"web/a@b now serves {second}\n"
    missing = run_octavo("adapter", "promote", "web/a@b", "--server", chat_server.url)
    assert_clear_error(missing, "has no canary")
