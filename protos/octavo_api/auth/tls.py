"""Turns the TLS settings into what gRPC and HTTP need. Bad files raise SettingsError."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

import grpc

from octavo_api.settings.access import PUBLIC_CA, TlsSettings
from octavo_api.settings.core import SettingsError


class ClientPems(NamedTuple):
    """The arguments of `grpc.ssl_channel_credentials`, whose own result cannot be pickled."""

    roots: bytes | None
    key: bytes | None
    chain: bytes | None


def grpc_server(settings: TlsSettings, client_ca: str | None) -> grpc.ServerCredentials | None:
    key, chain = _identity(settings)
    if not (key and chain):
        if client_ca:
            raise SettingsError("--tls-client-ca needs --tls-cert and --tls-key")
        return None
    roots = _authorities("--tls-client-ca", client_ca) if client_ca else None
    return grpc.ssl_server_credentials([(key, chain)], roots, require_client_auth=bool(roots))


def grpc_client(settings: TlsSettings) -> ClientPems | None:
    key, chain = _identity(settings)
    if not (chain or settings.tls_ca):
        return None
    return ClientPems(_private_roots(settings), key, chain)


def http_server(settings: TlsSettings) -> ssl.SSLContext | None:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    return context if _load_identity(context, settings) else None


def http_client(settings: TlsSettings) -> ssl.SSLContext:
    roots = _private_roots(settings)
    context = ssl.create_default_context(cadata=roots.decode() if roots else None)
    _load_identity(context, settings)
    return context


def _private_roots(settings: TlsSettings) -> bytes | None:
    if not settings.tls_ca or settings.tls_ca == PUBLIC_CA:
        return None
    return _authorities("--tls-ca", settings.tls_ca)


def _authorities(flag: str, path: str) -> bytes:
    # Bundles have comments with authorities' names, and ssl takes only ASCII.
    text = _read(flag, path).decode("ascii", "ignore")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError):
        raise SettingsError(f"{flag} {path} holds no PEM certificate") from None
    return text.encode()


def _identity(settings: TlsSettings) -> tuple[bytes, bytes] | tuple[None, None]:
    """Reads and checks the key and the chain, since gRPC would only fail to bind or connect."""
    if not (settings.tls_cert or settings.tls_key):
        return None, None
    _load_identity(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), settings)
    assert settings.tls_cert and settings.tls_key
    return _read("--tls-key", settings.tls_key), _read("--tls-cert", settings.tls_cert)


def _load_identity(context: ssl.SSLContext, settings: TlsSettings) -> bool:
    cert, key = settings.tls_cert, settings.tls_key
    if not (cert and key):
        if cert or key:
            raise SettingsError("give both --tls-cert and --tls-key, or neither")
        return False
    _authorities("--tls-cert", cert)
    _read("--tls-key", key)
    try:
        context.load_cert_chain(Path(cert).expanduser(), Path(key).expanduser(), _refuse_passphrase)
    except ssl.SSLError as error:
        problem = f"--tls-key must be the PEM private key of {cert} ({error.reason or 'not PEM'})"
        raise SettingsError(problem) from None
    return True


def _refuse_passphrase() -> NoReturn:
    raise SettingsError("--tls-key is encrypted; give a key with no passphrase")


def _read(flag: str, path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        # The message leaves out the path, because someone may have given the key itself.
        raise SettingsError(f"cannot read the file that {flag} names: {error.strerror}") from None
