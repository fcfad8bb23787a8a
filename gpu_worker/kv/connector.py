"""The interface to an outside store of KV blocks.

`--kv-connector MODULE:ATTRIBUTE` names a `ConnectorFactory`, which the worker calls once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

LAYOUT_VERSION = 1


class BlockKey(NamedTuple):
    """The hash covers the tokens, the model and its types, block size, windows, adapter and tenant.

    Its types are --dtype, --quantization and --kv-dtype.
    """

    group: int
    hash: bytes


@dataclass(frozen=True)
class GroupLayout:
    # Row-major: [layers, 2 (keys, then values), KV heads, tokens per block, head dim].
    # A snapshot of recurrent state is [bytes], and a group of 0 bytes is never saved or loaded.
    # With --kv-dtype, rows of scales follow a head's tokens: see the kernels' `kv_layout`.
    block_shape: tuple[int, ...]
    block_bytes: int


@dataclass(frozen=True)
class KvLayout:
    """What a block's bytes mean. Blocks saved under one version must not load under another."""

    dtype: str
    groups: tuple[GroupLayout, ...]
    version: int = LAYOUT_VERSION


@runtime_checkable
class KvConnector(Protocol):
    """Its methods are called from many threads at once. An exception fails only that block.

    A buffer is one whole block of the host pool, lent until the call returns. A new lease waits
    for the calls in progress, so they must not block for ever.
    """

    def has(self, key: BlockKey) -> bool:
        """Says quickly whether a block is stored, while a request waits. Loading may still fail."""

    def load(self, key: BlockKey, buffer: memoryview) -> bool:
        """Returns True only if the buffer now holds exactly what was saved."""

    def save(self, key: BlockKey, buffer: memoryview) -> bool:
        """Returns whether the store now has the block, which it may have had before."""


ConnectorFactory = Callable[[KvLayout], KvConnector]
