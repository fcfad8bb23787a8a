"""One version of an adapter."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Adapter:
    """Checked against the served model. Its file lasts as long as the library's hold on it."""

    digest: str
    path: Path
    num_bytes: int
    max_rank: int
    num_pages: int
