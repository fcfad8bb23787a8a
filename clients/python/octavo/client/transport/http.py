"""Makes one blocking call to a gateway, with the key and the TLS files in the environment."""

import asyncio
import json
from http import HTTPStatus
from typing import Any

import aiohttp
import grpc

from octavo.openai_api.session import error_message, open_session
from octavo_api.errors import OctavoError

_CODES: dict[int, grpc.StatusCode] = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}


def request_json(method: str, url: str, **options: Any) -> Any:
    """Returns the JSON of the answer, or raises OctavoError."""

    async def send() -> tuple[int, bytes]:
        async with (
            open_session() as session,
            # A redirect would turn a change into a GET, which would seem to have succeeded.
            session.request(method, url, allow_redirects=False, **options) as reply,
        ):
            return reply.status, await reply.read()

    try:
        status, body = asyncio.run(send())
        if status == HTTPStatus.OK:
            return json.loads(body)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        message = f"no gateway answered at {url}: {error}"
        raise OctavoError(grpc.StatusCode.UNAVAILABLE, message) from None
    message = error_message(body) or f"{url} answered with status {status}"
    raise OctavoError(_CODES.get(status, grpc.StatusCode.UNKNOWN), message)
