"""The options and addresses of gRPC connections, which clients and services share."""

from octavo_api.wire.limits import MAX_MESSAGE_BYTES

WORKER_PROTOCOL_VERSION = 2


def channel_options(max_message_bytes: int = MAX_MESSAGE_BYTES) -> list[tuple[str, int]]:
    return [
        # A server that is frozen or unplugged is noticed within 30 s.
        ("grpc.keepalive_time_ms", 10_000),
        ("grpc.keepalive_timeout_ms", 20_000),
        ("grpc.http2.ping_timeout_ms", 20_000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.max_receive_message_length", max_message_bytes),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # http_proxy is usually set for the model hub, and such a proxy rarely carries gRPC.
        ("grpc.enable_http_proxy", 0),
    ]


def worker_name(index: int, address: str) -> str:
    """Names a worker in metrics.

    One on a Unix socket goes by number, as its path keeps changing.
    """
    return str(index) if address.startswith("unix:") else address


def join_address(host: str, port: int) -> str:
    if host.startswith("unix:"):
        return host
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


class ListenError(Exception):
    """The address could not be bound."""
