"""Packed columns: arrays of little-endian 32-bit values in a protobuf bytes field."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

# In StepResponse.num_new_tokens, this means that the row's logits were not finite.
ROW_FAILED = -1
# In the same column, this means that the row's options allowed no token.
ROW_STUCK = -2


def pack_ints(values: ArrayLike) -> bytes:
    return np.asarray(values, dtype="<i4").tobytes()


def unpack_ints(column: bytes) -> NDArray[np.int32]:
    return np.frombuffer(column, dtype="<i4")


def pack_floats(values: ArrayLike) -> bytes:
    return np.asarray(values, dtype="<f4").tobytes()


def unpack_floats(column: bytes) -> NDArray[np.float32]:
    return np.frombuffer(column, dtype="<f4")
