"""Advertises the worker's address in Redis. Only the lease decides which scheduler holds it."""

import asyncio
import logging
from typing import NoReturn

from octavo_api.discovery.adverts import BEAT_SECONDS, AdvertStore, advertised_address
from octavo_api.settings.fleet import MemberSettings
from octavo_api.v1.fleet_pb2 import Advert

logger = logging.getLogger(__name__)


class Advertiser:
    def __init__(self, settings: MemberSettings, listening: str) -> None:
        self.advert = Advert(address=advertised_address(settings.advertise_address, listening))
        self._advert_store = AdvertStore(settings.redis or "", settings.redis_prefix, logger)

    async def run(self) -> NoReturn:
        try:
            while True:
                async with self._advert_store.visit():
                    await self._advert_store.post("workers", self.advert)
                await asyncio.sleep(BEAT_SECONDS)
        finally:
            await self._advert_store.close()
