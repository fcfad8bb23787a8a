"""The settings by which services find each other."""

from dataclasses import dataclass

from octavo_api.setting import setting

DEFAULT_WORKER_PORT = 50061


@dataclass(frozen=True)
class RedisSettings:
    redis: str | None = setting(None, "redis:// or rediss:// URL to publish KV events to.")
    redis_prefix: str = setting("octavo", "What this deployment's Redis keys start with.")


@dataclass(frozen=True)
class MemberSettings:
    """Those of `octavo worker` that concern the fleet."""


@dataclass(frozen=True)
class FleetSettings:
    worker_address: tuple[str, ...] = setting(
        (f"127.0.0.1:{DEFAULT_WORKER_PORT}",), "HOST:PORT of a worker to lease; repeatable."
    )
