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
    """Called from many threads at once. An exception fails only that block.

    A buffer is one whole block of the host pool, lent until the call returns. A new lease waits
    for the calls in progress, so they must not block for ever.
    """

    def has(self, key: BlockKey) -> bool:
        """A quick hint, for which a request waits. The load may still fail."""

    def load(self, key: BlockKey, buffer: memoryview) -> bool:
        """True only if the buffer now holds exactly what was saved. If not, it may hold junk."""

    def save(self, key: BlockKey, buffer: memoryview) -> bool:
        """Whether the store now has the block. It may have had it before."""


ConnectorFactory = Callable[[KvLayout], KvConnector]
