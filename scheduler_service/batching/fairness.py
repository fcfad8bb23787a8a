"""A tenant's claim on a worker. `accounts.py` keeps the score, and `turns.py` acts on it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Share:
    """Tenants that compete get computed tokens in proportion to their weights."""

    tenant: str = ""
    weight: float = 1.0  # finite, and above 0
