"""The keys' file, and a Listener's checks, with no model behind it."""

import asyncio
import hashlib
from pathlib import Path

import grpc
import pytest

from octavo import LocalServer
from octavo_api.auth.authenticator import Authenticator
from octavo_api.auth.key_files import Right, TenantRules
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.rpc.listener import Listener
from octavo_api.runtime import process
from octavo_api.settings.core import SettingsError
from octavo_api.v1.executor_pb2 import CancelRequest
from tests.support.access import make_certificate
from tests.support.programs import run_octavo

Code = grpc.StatusCode
KEY, ADMIN, SECRET, OLD_SECRET = (f"hush-{letter * 16}" for letter in "abcd")
KEYS = f"""
[tenants.ann]
keys = ["{KEY}", "SHA256:{hashlib.sha256(b"").hexdigest().upper()}"]
weight = 2
max_open_requests = 10
[tenants."ops.eu"]
admin_keys = "{ADMIN}"
"""
EXECUTOR, WORKER = "octavo_api.v1.Executor", "octavo_api.v1.Worker"


def written(path, text, **options):
    path.write_text(text, **options)
    return str(path)


@pytest.fixture
def keys(tmp_path):
    return {"api_keys": written(tmp_path / "keys.toml", KEYS)}


@pytest.fixture
def secret(tmp_path):
    return {"service_secret_file": written(tmp_path / "secret", f"{SECRET}\r\n\n{OLD_SECRET}\n")}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    ca, other_ca = make_certificate(folder, "ca"), make_certificate(folder, "other-ca")
    return {
        "ca": ca["tls_cert"],
        "service": make_certificate(folder, "service", "DNS:octavo-service", ca),
        "user": make_certificate(folder, "user", "DNS:user", ca),
        "stranger": make_certificate(folder, "stranger", "DNS:octavo-service", other_ca),
    }


def answers(service, values, *calls):
    """For each pair of credentials and method: the tenant that its handler saw, or the status."""

    async def echo(request, context):
        return request.tenant.encode()

    def call(address, credentials, method):
        with open_channel(address, credentials) as channel:
            try:
                return channel.unary_unary(f"/{service}/{method}")(b"", timeout=30).decode()
            except grpc.RpcError as error:
                return error.code()

    async def run():
        listener = Listener(service, "127.0.0.1", 0, 1 << 20, values)
        handler = grpc.unary_unary_rpc_method_handler(echo, CancelRequest.FromString)
        handlers = dict.fromkeys(("Cancel", "Future"), handler)
        listener.server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, handlers)]
        )
        await listener.start()
        try:
            return [await asyncio.to_thread(call, listener.address, *each) for each in calls]
        finally:
            await listener.server.stop(None)

    return asyncio.run(run())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_gives_callers_and_rules(tmp_path, encoding):
    authenticator = Authenticator(
        {"api_keys": written(tmp_path / "keys", KEYS, encoding=encoding, newline="\r\n")}
    )
    assert authenticator.identify(f"bearer  {KEY}")[:2] == ("ann", Right.USE)
    assert authenticator.identify(f"Bearer {ADMIN}")[:2] == ("ops.eu", Right.ADMIN)
    assert authenticator.tenant("ann") == TenantRules(2.0, 10)
    assert (
        authenticator.tenant("ops.eu") == authenticator.tenant("absent") == TenantRules(1.0, None)
    )


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", r"one or more \[tenants.NAME\]"),
        (f'"{KEY}" = "ann"', r"one or more \[tenants.NAME\]"),
        (f'[tenants]\n"{KEY}" = "ann"', r"one or more \[tenants.NAME\]"),
        (f"[{KEY}]\n[{KEY}]", r"not valid TOML \(at line 2"),
        (f'[tenants.a]\n"{KEY}" = true', "unknown field; it takes keys"),
        (f'[tenants.a]\nadmin-keys = ["{KEY}"]', "did you mean admin_keys"),
        (f'[tenants.a.com]\nkeys = ["{KEY}"]', "a dot needs quotes"),
        ('[tenants.""]', "name of tenant 1"),
        ('[tenants.a]\nkeys = ["hush"]', "item 1 in keys of tenant 'a' must be text of 16"),
        (f'[tenants.a]\nkeys = ["{KEY}", "{ADMIN} "]', "item 2 .* no spaces"),
        (f'[tenants.a]\nkeys = ["sha256:{KEY}"]', "64 hex digits"),
        (f'{KEYS}[tenants.b]\nkeys = ["{KEY}"]', "already among the keys of tenant 'ann'"),
        ("[tenants.a]\nweight = nan", "weight of tenant 'a'"),
        ("[tenants.a]\nweight = 0", "weight of tenant 'a'"),
        ("[tenants.a]\nmax_open_requests = true", "whole number above 0"),
    ],
)
def test_a_bad_file_is_refused_without_quoting_a_key(tmp_path, text, problem):
    with pytest.raises(SettingsError, match=problem) as caught:
        Authenticator({"api_keys": written(tmp_path / "keys", text)})
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("name", ["api_keys", "service_secret_file"])
def test_a_key_in_place_of_a_path_is_not_quoted(name):
    with pytest.raises(SettingsError, match="No such file") as caught:
        Authenticator({name: KEY})
    assert KEY not in str(caught.value) + repr(Credentials(api_key=KEY))


def test_an_empty_secret_does_not_leave_a_service_open(tmp_path):
    with pytest.raises(SettingsError, match="must hold a secret"):
        Authenticator({"service_secret_file": written(tmp_path / "secret", "\n")})


def test_rules_follow_the_file_and_outlast_its_loss(keys, caplog):
    authenticator, path = Authenticator(keys), Path(keys["api_keys"])

    async def run():
        following = asyncio.create_task(authenticator.follow_keys())
        path.write_text(KEYS.replace("weight = 2", "weight = 5"))
        await process.wait_until(lambda: authenticator.tenant("ann").weight == 5, 30)
        path.unlink()
        await process.wait_until(lambda: "keeping the old API keys" in caplog.text, 30)
        following.cancel()

    asyncio.run(run())
    assert authenticator.tenant("ann").weight == 5 and "No such file" in caplog.text


def test_an_unlisted_rpc_is_for_administrators_and_services(keys, secret):
    callers = [Credentials(api_key=key) for key in (None, KEY, ADMIN, OLD_SECRET)]
    calls = [(caller, "Future") for caller in (*callers, Credentials.of_service(secret))]
    expected = [Code.UNAUTHENTICATED, Code.PERMISSION_DENIED, "ops.eu", "", ""]
    assert answers(EXECUTOR, keys | secret, *calls) == expected


def test_mutual_tls_tells_services_from_other_holders_of_certificates(certificates, keys):
    values = certificates["service"] | keys | {"tls_client_ca": certificates["ca"]}
    trust = {"tls_ca": certificates["ca"], "tls_server_name": "octavo-service"}
    callers = [
        Credentials.of_service(certificates["service"] | trust),
        Credentials(**certificates["user"], **trust, api_key=KEY),
        Credentials(**certificates["user"], **trust),
        Credentials(**certificates["stranger"], **trust),
        Credentials(**trust, api_key=KEY),
        # These two do not accept the server.
        Credentials(**certificates["service"], tls_ca=certificates["ca"]),
        Credentials(**certificates["service"], tls_ca="public", tls_server_name="octavo-service"),
    ]
    calls = [(caller, "Cancel") for caller in callers]
    rest = [Code.UNAUTHENTICATED, *[Code.UNAVAILABLE] * 4]
    assert answers(EXECUTOR, values, *calls) == ["", "ann", *rest]
    assert answers(WORKER, values, *calls) == ["", Code.UNAUTHENTICATED, *rest]


def test_bad_tls_settings_are_refused_by_name(certificates):
    own, other = certificates["service"], certificates["user"]
    for values, problem in (
        ({"tls_cert": own["tls_cert"]}, "both --tls-cert and --tls-key"),
        (own | {"tls_key": other["tls_key"]}, "--tls-key must be the PEM private key of"),
        (own | {"tls_cert": own["tls_key"]}, "--tls-cert .* holds no PEM certificate"),
        (own | {"tls_client_ca": "absent.pem"}, "--tls-client-ca names: No such file"),
        ({"tls_client_ca": certificates["ca"]}, "needs --tls-cert"),
    ):
        with pytest.raises(SettingsError, match=problem):
            LocalServer("unused", **values)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]", "node.example"])
def test_listening_wider_needs_credentials_or_the_flag(host, keys, secret):
    for check in (Authenticator.check_grpc_host, Authenticator.check_http_host):
        with pytest.raises(SettingsError, match="--allow-unauthenticated"):
            check(Authenticator({}), host)
        for local in ("127.0.0.1", "localhost", "[::1]", "unix:/run/octavo"):
            check(Authenticator({}), local)
        check(Authenticator(keys), host)
        check(Authenticator({"allow_unauthenticated": True}), host)
    Authenticator(secret).check_grpc_host(host)


def test_keys_do_not_let_a_worker_listen_wider(keys):
    with pytest.raises(SettingsError, match="--service-secret-file"):
        Listener(WORKER, "0.0.0.0", 0, 1 << 20, keys)


def test_a_scheduler_with_keys_and_redis_needs_a_way_to_know_its_peers(
    keys, secret, certificates, tmp_path
):
    flags = ("--api-keys", keys["api_keys"], "--redis", f"unix://{tmp_path}/redis")
    result = run_octavo("scheduler", "--port", 0, *flags)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "would refuse each other" in result.stderr
    for values in ({}, keys | secret, keys | {"tls_client_ca": certificates["ca"]}):
        Authenticator(values).check_peers()


def test_a_gateway_does_not_lend_its_secret_by_accident(secret):
    with pytest.raises(SettingsError, match="lend a service's rights"):
        LocalServer("unused", gateway=True, **secret)
