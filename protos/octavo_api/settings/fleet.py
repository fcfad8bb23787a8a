"""The settings by which services find each other."""

from dataclasses import dataclass

from octavo_api.settings.setting import setting

DEFAULT_WORKER_PORT = 50061
DEFAULT_WORKER_ADDRESS = f"127.0.0.1:{DEFAULT_WORKER_PORT}"


@dataclass(frozen=True)
class RedisSettings:
    redis: str | None = setting(
        None, "redis:// or rediss:// URL where a fleet's members meet, and KV events go."
    )
    redis_prefix: str = setting("octavo", "What this deployment's Redis keys start with.")


@dataclass(frozen=True)
class AdvertSettings:
    advertise_address: str | None = setting(
        None,
        "HOST[:PORT] at which schedulers reach this process, with --redis. "
        "Default: where it listens, or this machine's address if that is everywhere.",
    )


@dataclass(frozen=True)
class MemberSettings(AdvertSettings, RedisSettings):
    """The settings of `octavo worker` that concern the fleet."""


@dataclass(frozen=True)
class RoutingSettings(AdvertSettings):
    routing: str = setting(
        "cache-aware",
        "How a worker is chosen: cache-aware (by prefix, adapter and load) or round-robin.",
        pattern="cache-aware|round-robin",
    )


@dataclass(frozen=True)
class FleetSettings(RoutingSettings):
    worker_address: tuple[str, ...] = setting(
        (),
        "HOST:PORT of a worker to lease; repeatable. "
        f"Default: {DEFAULT_WORKER_ADDRESS}, or none with --redis.",
    )
