"""Preprocesses image files into the patches that a vision encoder reads, off the step path."""

import ctypes
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo_api.errors import OctavoError
from octavo_api.media.image_files import MAX_DECODING_BYTES, ImageFile
from octavo_api.media.image_layout import Layout, Size, layout_of
from octavo_api.runtime.fair_budget import FairBudget
from octavo_api.v1.executor_pb2 import ImageConfig
from octavo_api.v1.worker_pb2 import AttachRequest

# The budget leaves room for small images beside the largest one that is allowed.
DECODING_BUDGET_BYTES = MAX_DECODING_BYTES + (64 << 20)
_NUM_THREADS = 8
# Each job is charged at least this, so the budget also shares out the threads.
_BYTES_PER_THREAD = DECODING_BUDGET_BYTES // _NUM_THREADS
# glibc keeps the memory that a thread frees for that thread, outside the budget, until trimmed.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_TRIM_ABOVE_BYTES = 8 << 20
# This holds about 90 images of a million pixels.
_MAX_RECENT_BYTES = 256 << 20
# An entry's key and bookkeeping take about this much.
_ENTRY_BYTES = 1 << 10

# These are the patches of each of an image's pieces.
_Decoded = list[NDArray[np.uint8]]


@dataclass(eq=False)
class Piece:
    """A tile or a whole image, which the vision encoder reads as a unit."""

    # This is the position of its first token in the prompt. The tokens go row after row.
    start: int
    # This is its width and height in tokens.
    grid: Size
    # The shape is [patches, patch size ** 2 * 3], and the rows are in `token_order`.
    patches: NDArray[np.uint8]
    # The host keeps the embeddings of its last tokens while a later step may need them.
    last_embeddings: Tensor | None = None

    @property
    def end(self) -> int:
        return self.start + self.grid[0] * self.grid[1]


def token_order(grid: Size, merge_size: int) -> NDArray[np.int64]:
    """Returns each patch's row and column, in an order that keeps a token's patches together."""
    rows, columns, down, across = np.indices((grid[1], grid[0], merge_size, merge_size), np.int64)
    return np.stack((rows * merge_size + down, columns * merge_size + across), -1).reshape(-1, 2)


class _RecentImages:
    """An LRU cache of decoded images, since each turn of a chat sends all its images again."""

    def __init__(self) -> None:
        self._images: OrderedDict[bytes, _Decoded] = OrderedDict()
        self._num_bytes = 0

    @staticmethod
    def key(request: AttachRequest, data: bytes) -> bytes:
        """Tenants and salts share nothing, or a quick answer would tell what another has sent."""
        parts = (request.tenant.encode(), request.cache_salt.encode(), data)
        return sha256(b"".join(sha256(part).digest() for part in parts)).digest()

    def get(self, key: bytes) -> _Decoded | None:
        if pieces := self._images.get(key):
            self._images.move_to_end(key)
        return pieces

    def put(self, key: bytes, pieces: _Decoded) -> None:
        if self._images.setdefault(key, pieces) is pieces:
            self._num_bytes += _size(pieces)
        while self._num_bytes > _MAX_RECENT_BYTES:
            self._num_bytes -= _size(self._images.popitem(last=False)[1])


def _size(pieces: _Decoded) -> int:
    return _ENTRY_BYTES + sum(patches.nbytes for patches in pieces)


class ImagePreprocessor:
    """Decodes and resizes images on threads, within a memory budget that tenants share."""

    def __init__(self, max_model_len: int) -> None:
        self._max_model_len = max_model_len
        self._budget = FairBudget(DECODING_BUDGET_BYTES, DECODING_BUDGET_BYTES // 2)
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "image")
        self._recent = _RecentImages()

    async def read(self, request: AttachRequest, config: ImageConfig) -> list[Piece]:
        """Queues each image separately, so other tenants and a cancellation can come between."""
        run, threads = partial(self._budget.run, request.tenant), self._threads
        starts = request.piece_starts
        measure = partial(self._measure, request, config)
        decoded = []
        for file, layout, key in await run(_BYTES_PER_THREAD, threads, measure):
            if not (pieces := self._recent.get(key)):
                num_bytes = max(layout.peak_bytes, _BYTES_PER_THREAD)
                pieces = await run(num_bytes, threads, partial(_decode, file, layout, config))
                self._recent.put(key, pieces)
            decoded += [(layout.grid, patches) for patches in pieces]
        return [Piece(start, *piece) for start, piece in zip(starts, decoded, strict=True)]

    def _measure(
        self, request: AttachRequest, config: ImageConfig
    ) -> list[tuple[ImageFile, Layout, bytes]]:
        """Returns each image's header, its layout and its key among the recent images."""
        images, starts = request.images[:], request.piece_starts
        files = [ImageFile(data, number) for number, data in enumerate(images, 1)]
        layouts = [layout_of(file, config) for file in files]
        sizes = [it.piece_tokens for it in layouts for _ in range(it.num_pieces)]
        # Each piece must end before the next one starts, and the last within the context.
        room = np.diff([0, *starts, self._max_model_len])
        if len(sizes) != len(starts) or min(room - [0, *sizes]) < 0:
            raise OctavoError.invalid("prompt.chat", "its images do not fit this worker's model")
        keys = [self._recent.key(request, data) for data in images]
        return list(zip(files, layouts, keys, strict=True))


def _decode(file: ImageFile, layout: Layout, config: ImageConfig) -> _Decoded:
    try:
        return [_patches(it, layout.grid, config) for it in _cut(file, layout, config.resample)]
    finally:
        if _malloc_trim and layout.peak_bytes > _TRIM_ABOVE_BYTES:
            _malloc_trim(0)


def _cut(file: ImageFile, layout: Layout, resample: int) -> Iterator[NDArray[np.uint8]]:
    """Yields the pixels of each tile and then of the whole image, as [height, width, 3]."""
    image, (width, height) = file.decode(), layout.piece
    for size in layout.scalings:
        image = image.resize(size, resample)
    for row, column in np.ndindex(layout.tiles[::-1]):
        left, top = column * width, row * height
        yield np.asarray(image.crop((left, top, left + width, top + height)))
    image = image.resize(layout.piece, resample)
    yield np.asarray(image)


def _patches(pixels: NDArray[np.uint8], grid: Size, config: ImageConfig) -> NDArray[np.uint8]:
    (columns, rows), merge, side = grid, config.merge_size, config.patch_size
    # A tile's side need not be a whole number of patches.
    pixels = pixels[: rows * merge * side, : columns * merge * side]
    by_token = pixels.reshape(rows, merge, side, columns, merge, 3 * side)
    return by_token.transpose(0, 3, 1, 4, 2, 5).reshape(-1, 3 * side * side)
