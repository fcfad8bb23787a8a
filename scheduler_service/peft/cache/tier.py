"""The pages and slots of one adapter cache."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(slots=True)
class Residence:
    pages: list[int]
    slot: int
    is_loaded: bool = False


class Tier:
    def __init__(self, num_pages: int, num_slots: int) -> None:
        self.num_pages = num_pages
        self.num_loads = 0
        # The keys are digests, and the least recently used comes first.
        self.residents: OrderedDict[str, Residence] = OrderedDict()
        self._free_pages = list(reversed(range(num_pages)))
        self._free_slots = list(reversed(range(num_slots)))
        self._lent_pages: set[int] = set()

    @property
    def num_free_pages(self) -> int:
        return len(self._free_pages) + len(self._lent_pages)

    @property
    def num_own_pages(self) -> int:
        return self.num_pages - len(self._lent_pages)

    def lend(self, pages: Iterable[int]) -> None:
        """Sets free pages aside, until they are given to `take_back`."""
        self._lent_pages.update(pages)
        self._free_pages = [page for page in self._free_pages if page not in self._lent_pages]

    def num_to_take_back(self, num_pages: int) -> int:
        """Returns how many lent pages would help to make that many free."""
        return max(min(num_pages - len(self._free_pages), len(self._lent_pages)), 0)

    def take_back(self, pages: list[int]) -> None:
        self._lent_pages.difference_update(pages)
        self._free_pages += pages

    def has_loaded(self, digest: str) -> bool:
        residence = self.residents.get(digest)
        return residence is not None and residence.is_loaded

    def victims(self, num_pages: int, candidates: Iterable[str]) -> list[str] | None:
        """Returns the first candidates whose eviction makes room, or None if all would not do."""
        chosen: list[str] = []
        room, remaining = len(self._free_pages), iter(candidates)
        while room < num_pages or not (self._free_slots or chosen):
            if (digest := next(remaining, None)) is None:
                return None
            chosen.append(digest)
            room += len(self.residents[digest].pages)
        return chosen

    def claim(self, digest: str, num_pages: int) -> Residence:
        # The pages are sorted so that adjacent ones can be copied together.
        pages = sorted(self._free_pages.pop() for _ in range(num_pages))
        self.residents[digest] = Residence(pages, self._free_slots.pop())
        return self.residents[digest]

    def touch(self, digest: str) -> None:
        if digest in self.residents:
            self.residents.move_to_end(digest)

    def evict(self, digest: str) -> None:
        if residence := self.residents.pop(digest, None):
            self._free_pages += reversed(residence.pages)
            self._free_slots.append(residence.slot)

    def check(self) -> None:
        """Asserts that every page and slot is in exactly one place."""
        residents = self.residents.values()
        pages = [page for residence in residents for page in residence.pages] + self._free_pages
        pages += self._lent_pages
        assert sorted(pages) == list(range(self.num_pages)), "a page is lost or doubled"
        slots = [residence.slot for residence in residents] + self._free_slots
        assert sorted(slots) == list(range(len(slots))), "a slot is lost or doubled"
