"""Usage records, rate limits and public prefixes, on one server with API keys."""

import asyncio
import csv
import io
import json
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import grpc
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM

from octavo import AsyncClient, Client, OctavoError
from octavo.client.request import build_request
from octavo.client.transport.servers import RetryState
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.v1.request_pb2 import REQUEST_TYPE_CONTEXT_ONLY, REQUEST_TYPE_GENERATION_ONLY
from octavo_api.wire.resume import ResumeState
from tests.support.adapters import save_peft
from tests.support.http import anthropic_client, fetch, sent
from tests.support.programs import run_octavo, start_local_server
from tests.support.serving import wait_for
from tests.support.usage import counts_of, recorded

FORMULA = '=1+1,"[red]x'
TENANTS = ("plain", "cancels", "resumes", "retries", "forges", "replays", "phases", "fails")
LIMITS = {
    "requests": "max_requests_per_minute = 2",
    "tokens": "max_tokens_per_minute = 10",
    "http": "max_requests_per_minute = 4\nmax_tokens_per_minute = 100_000",
}
PROMPT = list(range(20, 60))
ENDLESS = {"ignore_eos": True, "max_tokens": 2000}
HELLO = [{"role": "user", "content": "Hello"}]


def key_of(tenant):
    return tenant.encode().hex().ljust(16, "x")


def bearer(tenant):
    return {"Authorization": f"Bearer {key_of(tenant)}"}


@pytest.fixture(scope="module")
def server(chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("usage")
    tables = [
        f"[tenants.'{name}']\nadapter_keys = ['{key_of(name)}']\n{LIMITS.get(name, '')}"
        for name in (*TENANTS, "a", "b", FORMULA, *LIMITS)
    ]
    tables.append(f"[tenants.ops]\nadmin_keys = ['{key_of('ops')}']")
    (folder / "keys.toml").write_text("\n".join(tables))
    (public := folder / "public").mkdir()
    settings = {"api_keys": str(folder / "keys.toml"), "public_prefix": [str(public)]}
    settings |= {"served_model_name": ["tiny"], "gateway": True, "kv_blocks": 512}
    with start_local_server(chat_model, **settings) as local, ExitStack() as stack:

        def client(tenant):
            credentials = Credentials(api_key=key_of(tenant))
            return stack.enter_context(Client(local.address, credentials=credentials))

        def stub(tenant):
            channel = open_channel(local.address, Credentials(api_key=key_of(tenant)))
            return ExecutorStub(stack.enter_context(channel))

        yield SimpleNamespace(**locals(), url=local.url, admin=client("ops"))


def interrupted(server, tenant, request, num_tokens):
    """Reads at least so many tokens, drops the call, and returns the request that resumes it."""
    state, call = ResumeState(request), server.stub(tenant).GenerateStream(request)
    while sum(len(it.token_ids) for it in state.sequences) < num_tokens:
        state.note(next(call))
    call.cancel()
    wait_for(lambda: not server.admin.status().num_open_requests, "the request to close")
    return state.request()


def test_requests_count_as_their_usage_says_under_the_adapters_stored_name(server, chat_model):
    client, folder = server.client("plain"), server.folder / "adapter"
    save_peft(folder, AutoModelForCausalLM.from_pretrained(chat_model), target_modules=["q_proj"])
    digest = client.add_adapter("own", folder).digest
    short = {"max_tokens": 4, "ignore_eos": True}
    kinds = [{}, {"num_sequences": 3}, {"beam_width": 2}]
    usages = [client.generate(PROMPT, **short, **options).usage for options in kinds]
    for name in ("own", f"own@{digest[:8]}"):
        client.generate([5], adapter=name, **short)
    for options in ({"adapter": "unknown"}, {"max_tokens": -1}):
        with pytest.raises(OctavoError):
            client.generate([5], **options)
    cached, output = (
        sum(getattr(it, f"num_{n}_tokens") for it in usages) for n in ("cached", "output")
    )
    assert cached
    assert {row.adapter: counts_of(row) for row in client.usage()} == {
        "": (3, 120, cached, output),
        "@plain/own": (2, 2, 0, 8),
    }
    text = fetch(server.url, "/metrics", headers=bearer("ops"))[1].decode()
    samples = [it for family in text_string_to_metric_families(text) for it in family.samples]
    own = {it.name: it.value for it in samples if it.labels.get("adapter") == "@plain/own"}
    assert (own["octavo_usage_requests_total"], own["octavo_usage_output_tokens_total"]) == (2, 8)
    narrowed = fetch(server.url, "/metrics", headers=bearer("ops") | {"X-Octavo-Tenant": "a"})[1]
    assert b"octavo_requests_total" in narrowed and b"@plain/own" not in narrowed


def test_a_cancelled_request_counts_once_and_also_while_it_runs(server):
    client = server.client("cancels")
    stream = client.stream(PROMPT, request_id="it", **ENDLESS)
    pieces = [next(stream)]
    assert recorded(client, "cancels")[:2] == (1, 40)
    client.cancel("it")
    pieces += stream
    assert recorded(client, "cancels") == (1, 40, 0, sum(len(it.token_ids) for it in pieces))


def test_a_stream_counts_once_however_often_its_connection_breaks(server):
    request = build_request(PROMPT, ENDLESS, "")
    for num_tokens in (3, 6, 9):
        request = interrupted(server, "resumes", request, num_tokens)
    request.max_tokens = len(request.resume.sequences[0].token_ids) + 5
    server.stub("resumes").Generate(request)
    requests, prompt, cached, output = recorded(server.admin, "resumes")
    assert (requests, prompt, cached) == (1, 40, 0)
    # A call that was dropped may have been sent more tokens than the last one asked for.
    assert output >= request.max_tokens


def test_a_try_that_got_no_response_and_the_next_one_count_once(server):
    retries = RetryState(build_request(PROMPT, {**ENDLESS, "temperature": 0}, ""), 30)
    interrupted(server, "retries", retries.request, 3)
    num_lost = recorded(server.admin, "retries")[3]
    retries.pause_after(OctavoError(grpc.StatusCode.UNAVAILABLE, "the connection broke"))
    retries.request.max_tokens = num_lost + 2
    server.stub("retries").Generate(retries.request)
    assert recorded(server.admin, "retries") == (1, 40, 0, num_lost + 2)


def test_a_finished_try_whose_response_was_lost_and_the_next_one_count_once(server):
    options = {**ENDLESS, "temperature": 0, "max_tokens": 5}
    retries = RetryState(build_request(PROMPT, options, ""), 30)
    server.stub("retries").Generate(retries.request)
    before = recorded(server.admin, "retries")
    retries.pause_after(OctavoError(grpc.StatusCode.UNAVAILABLE, "the connection broke"))
    server.stub("retries").Generate(retries.request)
    assert before[0] > 0 and recorded(server.admin, "retries") == before


def test_a_forged_resume_counts_as_a_new_request_with_all_that_it_claims(server):
    stub = server.stub("forges")
    honest = interrupted(server, "forges", build_request(PROMPT, ENDLESS, ""), 3)
    honest.max_tokens = len(honest.resume.sequences[0].token_ids) + 2
    forgeries = [type(honest).FromString(honest.SerializeToString()) for _ in range(3)]
    forgeries[0].prompt.token_ids.ids[0] += 1
    forgeries[1].resume.origin.stream_id = bytes(16)
    # A special token has no text, so the claimed length of the text still fits.
    forgeries[2].resume.sequences[0].token_ids.insert(0, 1)
    before = recorded(server.admin, "forges")
    for forgery in forgeries:
        stub.Generate(forgery)
    after = recorded(server.admin, "forges")
    assert (after[:2], after[3] - before[3]) == ((4, 160), 3 * honest.max_tokens)


def test_a_resume_that_is_replayed_counts_each_further_time(server):
    request = interrupted(server, "replays", build_request(PROMPT, ENDLESS, ""), 3)
    request.max_tokens = len(request.resume.sequences[0].token_ids) + 2
    for _ in range(3):
        server.stub("replays").Generate(request)
    assert recorded(server.admin, "replays")[:2] == (3, 120)


def test_a_request_that_fails_itself_once_it_has_its_logits_still_counts(server):
    def fail(*arguments):
        raise ValueError("these logits were all that was wanted")

    async def run():
        credentials = Credentials(api_key=key_of("fails"))
        client = AsyncClient(server.local.address, credentials=credentials)
        async with client, client.multiplex() as multiplexer:
            await multiplexer.generate(PROMPT, logits_callback=fail)

    with pytest.raises((OctavoError, ValueError), match="all that was wanted"):
        asyncio.run(run())
    wait_for(lambda: recorded(server.admin, "fails") == (1, 40, 0, 0), "the request to count")


def test_no_key_can_pass_a_request_off_as_relayed(server):
    request = build_request([5], {"max_tokens": 1}, "")
    request.is_relayed = True
    with pytest.raises(grpc.RpcError) as caught:
        server.stub("ops").Generate(request)
    assert caught.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_a_prefill_and_its_decode_are_one_request(server):
    stub = server.stub("phases")
    request = build_request(PROMPT, {"max_tokens": 5, "ignore_eos": True}, "")
    request.request_type = REQUEST_TYPE_CONTEXT_ONLY
    request.context_phase_params.CopyFrom(stub.Generate(request).context_phase_params)
    request.request_type = REQUEST_TYPE_GENERATION_ONLY
    stub.Generate(request)
    assert recorded(server.admin, "phases") == (1, 40, 0, 5)


def test_a_tenant_reads_only_its_own_usage_and_its_name_stays_text(server):
    for tenant in (FORMULA, "ops"):
        server.client(tenant).generate([5, 6], max_tokens=1)
    counts = {"requests": 1, "prompt_tokens": 2, "cached_tokens": 0, "output_tokens": 1}
    report = json.loads(fetch(server.url, "/v1/usage", headers=bearer(FORMULA))[1])
    assert report["data"] == [{"tenant": FORMULA, "adapter": "", **counts}]
    for query, status in (
        ("tenant=ops", 403),
        ("tenant=", 403),
        ("tennant=a", 400),
        ("end=x", 400),
    ):
        assert fetch(server.url, f"/v1/usage?{query}", headers=bearer(FORMULA))[0] == status
    with pytest.raises(OctavoError, match="another tenant's usage"):
        server.client(FORMULA).usage(tenant="ops")
    assert {FORMULA, "ops"} <= {row.tenant for row in server.admin.usage()}

    def command(*flags):
        result = run_octavo("usage", *flags, OCTAVO_API_KEY=key_of(FORMULA))
        assert not result.returncode, result.stderr
        return result.stdout

    text = command("--server", server.url, "--csv", "--group-by", "month,tenant")
    path = "/v1/usage?format=csv&group_by=tenant,month"
    assert fetch(server.url, path, headers=bearer(FORMULA))[1].decode() == text
    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["tenant"], row["start"][7:], row["requests"]) == (
        f"'{FORMULA}",
        "-01T00:00:00Z",
        "1",
    )
    assert f"{FORMULA}  (base model)" in command("--server", server.local.address)


@pytest.mark.parametrize(("tenant", "num_allowed"), [("requests", 2), ("tokens", 1)])
def test_grpc_refuses_a_tenant_over_its_limit_and_says_how_long_to_wait(
    server, tenant, num_allowed
):
    request = build_request(PROMPT, {"max_tokens": 1}, "")
    request.batch_id = "a tenant cannot make its requests count as one"
    stub = server.stub(tenant)
    for _ in range(num_allowed):
        assert getattr(stub.Generate(request).rate_limits, tenant).limit
    with pytest.raises(grpc.RpcError) as caught:
        stub.Generate(request)
    error = OctavoError.from_rpc(caught.value)
    assert error.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert f"max_{tenant}_per_minute" in error.message and error.rate_limits.retry_seconds > 0
    assert not server.admin.status().num_open_requests


def test_every_http_protocol_has_the_limits_and_their_headers(server):
    options = {"api_key": key_of("http"), "max_retries": 0}
    gpt = openai.OpenAI(base_url=f"{server.url}/v1", **options)
    claude = anthropic_client(server.url, **options)
    short = {"model": "tiny", "max_tokens": 1}
    calls = [
        lambda: gpt.completions.with_raw_response.create(prompt=["a"] * 9, **short),
        lambda: gpt.chat.completions.with_raw_response.create(messages=HELLO, stream=True, **short),
        lambda: gpt.responses.with_raw_response.create(
            model="tiny", input="a", max_output_tokens=16
        ),
        lambda: claude.messages.with_raw_response.create(messages=HELLO, **short),
    ]
    for number, call in enumerate(calls, 1):
        headers = call().headers
        assert headers["x-ratelimit-limit-tokens"] == "100000" and "retry-after" not in headers
        assert int(headers["anthropic-ratelimit-requests-remaining"]) >= 4 - number
    # The allowance grows back meanwhile, so use up whatever is there.
    body = {"prompt": "a", **short}
    wait_for(lambda: fetch(server.url, "/v1/completions", body, bearer("http"))[0] == 429, "a 429")
    for call in calls:
        with pytest.raises((openai.RateLimitError, anthropic.RateLimitError)) as caught:
            call(), call()
        headers = caught.value.response.headers
        assert headers["x-ratelimit-remaining-requests"] == "0"
        assert 1 <= int(headers["retry-after"]) <= 15
    with sent(server.url, "/v1/completions", body, bearer("a")) as connection:
        assert "x-ratelimit-limit-requests" not in connection.getresponse().headers


def test_a_prefix_is_shared_only_while_its_file_says_so(server):
    prefix, file, salts = list(range(100, 164)), server.public / "system.json", iter(range(10**6))

    clients = [server.client(tenant) for tenant in "ab"]

    def is_shared():
        for client in clients:
            options = {"max_tokens": 1, "cache_salt": str(next(salts))}
            usage = client.generate([*prefix, 7], **options).usage
        return usage.num_cached_tokens == len(prefix)

    assert not is_shared()
    for withdraw in (file.unlink, lambda: file.write_text("[100, 101,")):
        file.write_text(json.dumps(prefix))
        wait_for(is_shared, "the prefix to become public")
        withdraw()
        wait_for(lambda: not is_shared(), "the prefix to become private")
