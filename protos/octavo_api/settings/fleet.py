"""The settings by which services find each other."""

from dataclasses import dataclass

from octavo_api.settings.setting import setting

DEFAULT_WORKER_PORT = 50061
DEFAULT_WORKER_ADDRESS = f"127.0.0.1:{DEFAULT_WORKER_PORT}"
DEFAULT_ENGINE_PROCESSES = 16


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
    engine_processes: int | None = setting(
        None,
        "Most processes that plan the workers' steps and write their output. 0 leaves that to the "
        f"scheduler's main process. Default: one for each worker, up to {DEFAULT_ENGINE_PROCESSES}"
        ", or 0 if only one worker is named.",
        range=(0, 4096),
    )


@dataclass(frozen=True)
class FleetSettings(RoutingSettings):
    worker_address: tuple[str, ...] = setting(
        (),
        "HOST:PORT of a worker to lease; repeatable. "
        f"Default: {DEFAULT_WORKER_ADDRESS}, or none with --redis.",
    )
