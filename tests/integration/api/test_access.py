"""One `octavo serve` with API keys and TLS, and nothing else asked of its user."""

import asyncio
import hashlib
import http.client
import json
import queue
import re
import shutil
import ssl
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlsplit

import grpc
import psutil
import pytest

from octavo import AsyncClient, Client, OctavoError
from octavo.gateway.application import Gateway
from octavo.openai_api.session import open_session
from octavo_api.auth.authenticator import Authenticator
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.settings.core import GatewaySettings
from octavo_api.v1 import adapter_pb2, executor_pb2, request_pb2, worker_pb2
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from tests.support.access import REFLECTION, make_certificate, outcome
from tests.support.adapters import pieces, save_peft
from tests.support.checkpoints import tiny_model
from tests.support.examples import LANGUAGES, run_example
from tests.support.programs import OCTAVO, Program, health, run_octavo
from tests.support.serving import wait_for

Code = grpc.StatusCode
ANN, BOB, WATCHER, ADMIN, BRIEF, WRONG = (f"hush-{letter * 16}" for letter in "abcdef")
ANN_SHIPS, BOB_SHIPS = (f"hush-{letter * 16}" for letter in "gh")
KEYS = f"""
[tenants.ann]
keys = ["{ANN}"]
adapter_keys = ["{ANN_SHIPS}"]
max_adapters = 1
[tenants.bob]
keys = ["sha256:{hashlib.sha256(BOB.encode()).hexdigest()}"]
adapter_keys = ["{BOB_SHIPS}"]
max_open_requests = 1
[tenants.ops]
monitor_keys = ["{WATCHER}"]
admin_keys = ["{ADMIN}"]
"""
EXECUTOR = executor_pb2.DESCRIPTOR.services_by_name["Executor"]
WORKER = worker_pb2.DESCRIPTOR.services_by_name["Worker"]
FOR_TENANTS = {"Generate", "GenerateStream", "Multiplex", "Cancel", "Tokenize", "GetVocabulary"}
FOR_TENANTS |= {
    "Classify",
    "Score",
    "Rerank",
    "Detokenize",
    "GetModelInfo",
    "UnpinBlocks",
    "ListAdapters",
    "ResolveAdapter",
    "GetUsage",
    "ServerReflectionInfo",
}
FOR_SHIPPERS = FOR_TENANTS | {"AddAdapter", "UpdateAdapter", "RemoveAdapter"}
FOR_MONITORS = FOR_TENANTS | {"GetStatus", "GetMetrics", "GetStats"}
COMPLETION = {"model": "tiny", "prompt": [5, 6, 7], "max_tokens": 2}


@dataclass
class Guarded:
    program: Program
    address: str
    url: str
    folder: Path

    @property
    def ca(self):
        return str(self.folder / "ca.pem")

    def credentials(self, key):
        return Credentials(api_key=key, tls_ca=self.ca)

    def channel(self, key):
        return open_channel(self.address, self.credentials(key))

    def client(self, key, tenant=""):
        return Client(self.address, tenant=tenant, credentials=self.credentials(key))

    @contextmanager
    def response(self, key, path, body=None, headers=None, method=None, url=None):
        context = ssl.create_default_context(cafile=self.ca)
        host = urlsplit(url or self.url).netloc
        headers = (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {})
        with closing(http.client.HTTPSConnection(host, context=context, timeout=60)) as link:
            method = method or ("POST" if body else "GET")
            link.request(method, path, body and json.dumps(body), headers)
            yield link.getresponse()

    def status(self, *arguments, **options):
        with self.response(*arguments, **options) as response:
            return response.status

    def json(self, *arguments, **options):
        with self.response(*arguments, **options) as response:
            return json.load(response)


@pytest.fixture(scope="module")
def server(plain_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    own = make_certificate(folder, "server", "IP:127.0.0.1", make_certificate(folder, "ca"))
    (folder / "keys.toml").write_text(KEYS)
    flags = ("--device", "cpu", "--port", 0, "--metrics-port", 0, "--kv-blocks", 4096)
    flags += ("--served-model-name", "tiny", "--state-dir", folder / "state", "--log-requests")
    (folder / "dir").mkdir()
    flags += ("--adapter-dir", folder / "dir", "--api-keys", folder / "keys.toml")
    flags += ("--tls-cert", own["tls_cert"], "--tls-key", own["tls_key"])
    with Program(*OCTAVO, "serve", plain_model, *flags) as program:
        address = program.wait_for_line(f"{plain_model} on ").removesuffix(
            ". Press Ctrl-C to stop."
        )
        url = program.wait_for_line("API is at ").removesuffix("/v1")
        yield Guarded(program, address, url, folder)
        assert "hush-" not in program.output and "Traceback" not in program.output


@pytest.fixture(scope="module")
def adapter(server):
    """Registered as `public`, and for Ann alone as `anns`."""
    folder = server.folder / "adapter"
    save_peft(folder, tiny_model(), target_modules=["q_proj"])
    with server.channel(ADMIN) as channel:
        for name, tenants in (("public", []), ("anns", ["ann"])):
            upload = adapter_pb2.AddAdapterRequest(name=name, tenants=tenants, files=pieces(folder))
            ExecutorStub(channel).AddAdapter(iter([upload]))
    return folder


def request(**fields):
    return request_pb2.GenerateRequest(prompt={"token_ids": {"ids": [5, 6, 7]}}, **fields)


def start(**fields):
    return executor_pb2.MultiplexRequest(starts=[{"tag": 1, "request": request(**fields)}])


def refusal(call):
    with pytest.raises((grpc.RpcError, OctavoError)) as caught:
        call()
    error = caught.value
    return error if isinstance(error, OctavoError) else OctavoError.from_rpc(error)


@pytest.mark.parametrize("key", [None, WRONG, "sha256:" + hashlib.sha256(BOB.encode()).hexdigest()])
def test_every_rpc_refuses_a_missing_or_wrong_key(server, key):
    with server.channel(key) as channel:
        codes = {m.name: outcome(channel, m) for m in (*EXECUTOR.methods, *REFLECTION.methods)}
    assert len(codes) > len(FOR_MONITORS) and set(codes.values()) == {Code.UNAUTHENTICATED}


@pytest.mark.parametrize(
    ("key", "allowed"),
    [(ANN, FOR_TENANTS), (ANN_SHIPS, FOR_SHIPPERS), (WATCHER, FOR_MONITORS), (ADMIN, None)],
)
def test_a_key_reaches_only_the_rpcs_of_its_right(server, key, allowed):
    with server.channel(key) as channel:
        codes = {m.name: outcome(channel, m) for m in (*EXECUTOR.methods, *REFLECTION.methods)}
    assert not {Code.UNAUTHENTICATED, Code.UNKNOWN} & set(codes.values())
    reached = {name for name, code in codes.items() if code != Code.PERMISSION_DENIED}
    assert reached == (allowed or set(codes))


@pytest.mark.parametrize("key", [None, WRONG, ADMIN])
def test_the_worker_takes_nothing_but_the_launchers_secret(server, key):
    services = psutil.Process(server.program.process.pid).children()
    (worker,) = (service for service in services if "gpu_worker" in service.cmdline())
    (socket,) = {own.laddr for own in worker.net_connections("unix") if own.laddr}
    assert health(f"unix:{socket}") == "SERVING"
    with open_channel(f"unix:{socket}", Credentials(api_key=key)) as channel:
        codes = {outcome(channel, method) for method in (*WORKER.methods, *REFLECTION.methods)}
    assert codes == {Code.UNAUTHENTICATED}


@pytest.mark.parametrize("key", [None, WRONG])
def test_every_route_but_health_and_the_consoles_files_refuses_a_missing_or_wrong_key(server, key):
    router = Gateway(Mock(), Mock(), GatewaySettings(), Authenticator({}), Mock(), False).app.router
    routes = {(route.method, route.resource.canonical) for route in router.routes()}
    assert ("POST", "/v1/completions") in routes
    # The console has no file named x.
    keyless = {"/health": 200, "/health/live": 200, "/": 200, "/console/{file}": 404}
    for method, pattern in routes | {("GET", "/absent")}:
        # The body never comes, so an answer shows that it was not waited for.
        headers = {"Content-Length": "100"} if method == "POST" else {}
        status = server.status(key, re.sub("{.*}", "x", pattern), headers=headers, method=method)
        assert status == keyless.get(pattern, 401), pattern
    with server.response(key, "/v1/models") as response:
        assert response.headers["WWW-Authenticate"] == "Bearer"
        error = json.load(response)["error"]
    assert error["code"] == "invalid_api_key" and WRONG not in error["message"]


def test_anthropics_header_carries_a_key_too_and_its_routes_refuse_in_its_shape(server):
    assert server.status(None, "/v1/models", headers={"x-api-key": ANN}) == 200
    refusal = server.json(None, "/v1/messages", {"messages": []}, {"x-api-key": WRONG})
    assert (refusal["type"], refusal["error"]["type"]) == ("error", "authentication_error")


def test_metrics_need_a_monitors_key_on_both_ports(server):
    for url in (server.url, server.program.wait_for_line("metrics on ")):
        keys = (None, WRONG, ANN, WATCHER, ADMIN)
        assert [server.status(key, "/metrics", url=url) for key in keys] == [
            401,
            401,
            403,
            200,
            200,
        ]
        with server.response(WATCHER, "/metrics", url=url) as response:
            assert b"octavo_worker_up" in response.read()


def test_a_key_fixes_the_tenant(server):
    endless = {"max_tokens": 60_000, "ignore_eos": True, "request_id": "mine"}
    with server.client(ANN) as ann, server.client(BOB) as bob, server.client(ADMIN) as admin:
        with closing(ann.stream([5, 6, 7], **endless)) as stream:
            next(stream)
            assert not bob.cancel("mine") and not admin.cancel("mine")
            error = refusal(lambda: bob.cancel("mine", tenant="ann"))
            assert (error.code, error.field) == (Code.PERMISSION_DENIED, "tenant")
            assert admin.cancel("mine", tenant="ann")
        assert not bob.cancel("mine", tenant="bob")


def test_a_tenants_full_queue_refuses_only_that_tenant(server):
    with server.client(ANN) as ann, server.client(BOB) as bob:
        with closing(bob.stream([5], ignore_eos=True, request_id="only")) as stream:
            next(stream)
            error = refusal(lambda: bob.generate([5], max_tokens=1))
            assert error.code == Code.RESOURCE_EXHAUSTED and "tenant" in error.message
            assert server.status(BOB, "/v1/completions", COMPLETION) == 429
            assert ann.generate([5], max_tokens=1).token_ids
            assert bob.cancel("only") and list(stream)
        assert bob.generate([5], max_tokens=1).token_ids


def test_an_adapter_serves_only_its_tenants(server, adapter):
    with server.client(ANN) as ann, server.client(BOB) as bob:
        assert ann.generate([5], max_tokens=1, adapter="anns").token_ids
        assert refusal(lambda: bob.generate([5], adapter="anns")).code == Code.NOT_FOUND


def test_an_adapters_owners_must_be_in_the_keys_file(server, adapter):
    with server.client(ADMIN) as admin:
        error = refusal(lambda: admin.add_adapter("anns", adapter, tenants=["anne"]))
        assert (error.field, "no tenant 'anne'" in error.message) == ("tenants", True)
        # Files that are sent for a request with no tenant belong to the key's.
        assert admin.add_adapter("sent", adapter, sender="").tenants == ["ops"]
        admin.remove_adapter("sent")


def test_a_multiplexed_start_gets_the_keys_tenant(server):
    with server.channel(BOB) as channel, server.client(ADMIN) as admin:
        multiplex = ExecutorStub(channel).Multiplex
        call = multiplex(iter([start(request_id="woven", ignore_eos=True)]), timeout=60)
        next(call)
        assert admin.cancel("woven", tenant="bob")
        error = refusal(lambda: list(multiplex(iter([start(tenant="ann")]), timeout=60)))
        assert (error.code, error.field) == (Code.PERMISSION_DENIED, "tenant")


def test_inline_weights_need_an_administrator(server, adapter):
    fields = {"max_tokens": 1, "lora": {"name": "public", "files": list(pieces(adapter))}}
    with server.channel(ANN) as channel:
        stub = ExecutorStub(channel)
        for call in (
            lambda: stub.Generate(request(**fields)),
            lambda: list(stub.GenerateStream(request(**fields))),
            lambda: list(stub.Multiplex(iter([start(**fields)]))),
        ):
            error = refusal(call)
            assert (error.code, error.field) == (Code.PERMISSION_DENIED, "lora.files")
    with server.channel(ADMIN) as channel:
        assert ExecutorStub(channel).Generate(request(**fields)).outputs


def test_a_tenant_is_shown_only_its_own_adapters(server, adapter):
    for key, expected in ((ANN, ["anns", "public"]), (BOB, ["public"])):
        with server.client(key) as client:
            assert [info.name for info in client.list_adapters()] == expected
        cards = server.json(key, "/v1/models")["data"]
        assert [card["id"] for card in cards if card["parent"]] == expected
    assert [server.status(key, "/v1/models/anns") for key in (ANN, BOB)] == [200, 404]
    with server.client(ADMIN) as admin:
        assert len(admin.list_adapters()) == 2


def test_the_gateway_acts_for_the_keys_tenant(server, adapter):
    def status(key, tenant=""):
        return server.status(key, "/v1/completions", COMPLETION, {"X-Octavo-Tenant": tenant})

    assert [status(BOB), status(BOB, "bob"), status(BOB, "ann")] == [200, 200, 403]
    assert status(ADMIN, "guest") == 200
    for tenant in ("bob", "guest"):
        server.program.wait_for_line(f'tenant="{tenant}"')


def test_the_file_is_followed_and_a_removed_key_loses_its_open_streams(server):
    def save(text):
        """Replaces the file atomically, since reading it while empty gives another error."""
        (draft := server.folder / "draft.toml").write_text(text)
        draft.replace(server.folder / "keys.toml")

    save(f'{KEYS}[tenants.brief]\nkeys = ["{BRIEF}"]\n')
    wait_for(lambda: server.status(BRIEF, "/v1/models") == 200, "the gateway to take the key")
    server.program.wait_for_line("scheduler: reloaded 7 API keys")
    outbox, endless = queue.Queue(), {"max_tokens": 60_000, "ignore_eos": True, "stream": True}
    with server.channel(BRIEF) as channel, server.channel(ANN) as other:
        idle = ExecutorStub(channel).Multiplex(iter(outbox.get, None), timeout=60)
        outbox.put(start(max_tokens=1))
        assert next(idle).responses[0].response.HasField("usage")

        save(f'{KEYS}[tenants.brief]\nkeys = ["{BRIEF}"')
        for service in ("scheduler", "gateway"):
            assert "not valid TOML" in server.program.wait_for_line(f"{service}: keeping the old")
        busy = ExecutorStub(channel).GenerateStream(request(ignore_eos=True), timeout=60)
        kept = ExecutorStub(other).GenerateStream(request(ignore_eos=True), timeout=60)
        next(busy), next(kept)
        with server.response(BRIEF, "/v1/completions", COMPLETION | endless) as events:
            assert events.status == 200
            save(KEYS)
            with pytest.raises((http.client.IncompleteRead, OSError)):
                events.read()
        for call in (idle, busy):
            error = refusal(lambda call=call: list(call))
            assert (error.code, error.message) == (Code.UNAUTHENTICATED, "the API key was revoked")
        assert kept.is_active() and outcome(channel, EXECUTOR.methods[0]) == Code.UNAUTHENTICATED
    outbox.put(None)
    assert server.status(BRIEF, "/v1/models") == 401
    with server.client(WATCHER) as client:
        wait_for(lambda: not client.status().num_open_requests, "the requests to be given up")


def test_clients_take_their_credentials_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("OCTAVO_API_KEY", ANN + "\r")
    monkeypatch.setenv("OCTAVO_TLS_CA", server.ca)
    monkeypatch.setenv("OCTAVO_TLS_SERVER_NAME", "127.0.0.1")

    async def use():
        async with AsyncClient(server.address) as client, client.multiplex() as stream:
            result = await stream.generate([5, 6, 7], max_tokens=2, ignore_eos=True)
        url = server.url.replace("127.0.0.1", "localhost")
        async with open_session() as session, session.get(f"{url}/v1/models") as response:
            return len(result.token_ids), response.status

    assert asyncio.run(use()) == (2, 200)


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_examples_take_a_key_and_an_authority(server, monkeypatch, language):
    """Only a caller that is let in learns that this model has no tokenizer."""
    for key, authority, message in (
        (ANN, server.ca, b"tokenizer"),
        ("wrong", server.ca, b"key"),
        (ANN, "absent.pem", b"absent.pem"),
    ):
        monkeypatch.setenv("OCTAVO_API_KEY", key)
        monkeypatch.setenv("OCTAVO_TLS_CA", authority)
        result = run_example(language, server.address, "Hello")
        assert result.returncode == 1 and message in result.stderr


def test_only_tls_is_served_and_health_needs_no_key(server):
    with open_channel(server.address, Credentials(api_key=ADMIN)) as channel:
        assert outcome(channel, EXECUTOR.methods[0]) == Code.UNAVAILABLE
    script = Path(__file__).parents[3] / "deploy/health_check.py"
    with Program(sys.executable, script, server.address, OCTAVO_TLS_CA=server.ca) as check:
        assert check.wait() == 0


def test_settings_are_not_in_the_services_arguments(server):
    services = psutil.Process(server.program.process.pid).children()
    assert sorted(service.cmdline()[1:] for service in services) == [
        ["-P", "-m", package] for package in ("gpu_worker", "octavo.gateway", "scheduler_service")
    ]


def test_tenants_ship_their_own_adapters_under_one_name(server, adapter, tmp_path):
    def served(key):
        answer = server.json(key, "/v1/completions", COMPLETION | {"model": "mine"})
        return answer.get("system_fingerprint")

    def names(key, **headers):
        return [it["name"] for it in server.json(key, "/v1/adapters", headers=headers)["data"]]

    rights = [server.json(key, "/v1/whoami")["rights"] for key in (ANN, ANN_SHIPS, WATCHER)]
    assert rights == [["use"], ["use", "manage_adapters"], ["use", "monitor"]]
    save_peft(tmp_path, tiny_model(), 1, target_modules=["q_proj"])
    variables = {"OCTAVO_API_KEY": ANN_SHIPS, "OCTAVO_TLS_CA": server.ca}
    added = run_octavo("adapter", "add", "mine", adapter, "--server", server.url, **variables)
    assert "only for ann" in added.stdout, added.stderr
    anns = served(ANN)
    assert served(BOB) is None
    with server.client(BOB_SHIPS) as bob, server.client(ANN_SHIPS) as ann:
        assert bob.add_adapter("mine", tmp_path).digest == served(BOB) != anns == served(ANN)
        assert "max_adapters of 1" in refusal(lambda: ann.add_adapter("more", adapter)).message
        assert refusal(lambda: bob.remove_adapter("@ann/mine")).code == Code.NOT_FOUND
    with server.channel(BOB_SHIPS) as channel:
        removal = adapter_pb2.RemoveAdapterRequest(name="mine", manager={"tenant": "ann"})
        assert (
            refusal(lambda: ExecutorStub(channel).RemoveAdapter(removal)).field == "manager.tenant"
        )
    assert {"@ann/mine", "@bob/mine"} <= set(names(ADMIN))
    assert names(BOB) == names(ADMIN, **{"X-Octavo-Tenant": "bob"})
    assert "mine" in names(BOB) and not any("ann" in name for name in names(BOB))
    for key, name in ((ANN, "mine"), (WATCHER, "public"), (ANN_SHIPS, "public")):
        assert server.status(key, f"/v1/adapters/{name}", method="DELETE") == 403
    assert server.status(ANN_SHIPS, "/v1/unload_lora_adapter", {"lora_name": "mine"}) == 200
    assert server.status(ADMIN, "/v1/adapters/@bob/mine", method="DELETE") == 200

    def identity(tenant, key):
        return f"{tenant} (key {hashlib.sha256(key.encode()).hexdigest()[:8]})"

    lines = (server.folder / "state" / "adapters" / "audit.jsonl").read_text().splitlines()
    assert [(it["who"], it["action"], it["adapter"]) for it in map(json.loads, lines[-4:])] == [
        (identity("ann", ANN_SHIPS), "add", "@ann/mine"),
        (identity("bob", BOB_SHIPS), "add", "@bob/mine"),
        (identity("ann", ANN_SHIPS), "remove", "@ann/mine"),
        (identity("ops", ADMIN), "remove", "@bob/mine"),
    ]


def test_vllms_routes_load_from_the_adapter_dir_for_an_administrator(server, adapter):
    def load(key, path, **fields):
        body = {"lora_name": "loaded", "lora_path": str(path), **fields}
        return server.status(key, "/v1/load_lora_adapter", body)

    def use():
        return server.status(ANN, "/v1/completions", COMPLETION | {"model": "loaded"})

    inside = shutil.copytree(adapter, server.folder / "dir" / "one")
    save_peft(server.folder / "dir" / "two", tiny_model(), 1, target_modules=["q_proj"])
    assert [load(ANN_SHIPS, inside), load(ADMIN, adapter), load(ADMIN, "absent")] == [403, 403, 404]
    assert [use(), load(ADMIN, inside), use(), load(ADMIN, "one")] == [404, 200, 200, 200]
    assert [load(ADMIN, "two"), load(ADMIN, "two", load_inplace=True)] == [400, 200]
    unload = (ADMIN, "/v1/unload_lora_adapter", {"lora_name": "loaded"})
    assert [server.status(*unload), use(), server.status(*unload)] == [200, 404, 404]
