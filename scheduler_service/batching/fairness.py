"""Weighted fair sharing of tokens between tenants."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Share:
    tenant: str = ""
    weight: float = 1.0  # finite, and above 0
