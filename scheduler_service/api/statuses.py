"""Turns a handler's OctavoError into its call's status."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from octavo_api.errors import OctavoError

Context = grpc.aio.ServicerContext[Any, Any]


@asynccontextmanager
async def statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except OctavoError as error:
        await error.abort(context)
