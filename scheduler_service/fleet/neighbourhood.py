"""All that a scheduler does because it has Redis, besides publishing its events."""

import logging
from collections.abc import Callable

from octavo_api.adverts import Noticeboard, advertised_address
from octavo_api.channels import Credentials
from octavo_api.fleet_settings import FleetSettings
from octavo_api.settings import SchedulerSettings
from octavo_api.v1.executor_pb2 import PeerStatus
from octavo_api.v1.fleet_pb2 import Advert
from scheduler_service.fleet.catalog import Catalog
from scheduler_service.fleet.directory import Directory
from scheduler_service.fleet.members import Members
from scheduler_service.fleet.router import Pool

logger = logging.getLogger(__name__)


def own_advert(name: str, settings: FleetSettings, listening: str) -> Advert:
    return Advert(name=name, address=advertised_address(settings.advertise_address, listening))


class Neighbourhood:
    def __init__(
        self,
        own: Advert,
        settings: SchedulerSettings,
        credentials: Credentials,
        members: Members,
        catalog: Catalog,
        pool: Pool,
        on_change: Callable[[], None],
    ) -> None:
        board = Noticeboard(settings.redis or "", settings.redis_prefix, logger)
        self.directory = Directory(board, own, members, catalog, lambda _: None)

    def status(self) -> list[PeerStatus]:
        return [PeerStatus(address=a, problem=p) for a, p in self.directory.strangers.items()]

    async def run(self) -> None:
        await self.directory.run()
