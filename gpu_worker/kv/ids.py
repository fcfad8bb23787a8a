"""Checks the ids that a scheduler sends. They become addresses, so none may be out of range."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from octavo_api.errors import OctavoError
from octavo_api.wire.columns import unpack_ints

_Pool = TypeVar("_Pool")


def pool_of(pools: Sequence[_Pool], group: int) -> _Pool:
    if not 0 <= group < len(pools):
        raise OctavoError.invalid("group", f"must be from 0 to {len(pools) - 1}")
    return pools[group]


def read_ids(field: str, column: bytes, count: int, limit: int) -> NDArray[np.int32]:
    if len(column) != 4 * count:
        raise OctavoError.invalid(field, f"must be a column of {count} ids")
    ids = unpack_ints(column)
    if count and not 0 <= ids.min() <= ids.max() < limit:
        raise OctavoError.invalid(field, f"ids must be from 0 to {limit - 1}")
    return ids
