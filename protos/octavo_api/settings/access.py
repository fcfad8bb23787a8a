"""The settings that say who may call a service, and how calls are encrypted."""

from dataclasses import dataclass

from octavo_api.settings.setting import setting

PUBLIC_CA = "public"


@dataclass(frozen=True)
class TlsSettings:
    """Clients read these from the environment too."""

    tls_cert: str | None = setting(
        None, "PEM certificate chain. It turns TLS on, and is shown to servers that ask for one."
    )
    tls_key: str | None = setting(None, "PEM private key of that certificate.")
    tls_ca: str | None = setting(
        None,
        f"Call other services over TLS, and trust this PEM file, or `{PUBLIC_CA}` authorities.",
    )
    tls_server_name: str | None = setting(
        None, "The name that their certificates must bear. Default: the host that is called."
    )


@dataclass(frozen=True)
class ServiceAccessSettings(TlsSettings):
    service_secret_file: str | None = setting(
        None, "A file with the secret that the services show each other."
    )
    allow_unauthenticated: bool = setting(
        False, "Listen beyond loopback even with no credentials to check."
    )


@dataclass(frozen=True)
class MutualTlsSettings:
    tls_client_ca: str | None = setting(
        None, "Every gRPC caller needs a certificate that an authority in this PEM file signed."
    )
    tls_service_identity: str = setting(
        "octavo-service", "Such a certificate is a service's if it bears this name."
    )


@dataclass(frozen=True)
class KeySettings:
    api_key: tuple[str, ...] = setting(
        (), "A key that callers must send, and that has every right; repeatable."
    )
    api_keys: str | None = setting(
        None, "A TOML file of tenants and their keys. It is read again when it changes."
    )
    allowed_host: tuple[str, ...] = setting(
        (), "A DNS name by which an HTTP port that asks for no key may be called; repeatable."
    )
