"""From image files to the patches that a tower reads. It runs in Attach, beside the steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo_api.errors import OctavoError
from octavo_api.media.image_files import ImageFile
from octavo_api.media.image_layout import Layout, Size, layout_of
from octavo_api.v1.executor_pb2 import ImageConfig


@dataclass(eq=False)
class Piece:
    """A tile, or a whole image. Its tokens go row after row."""

    start: int  # in the prompt
    grid: Size  # of its tokens
    patches: NDArray[np.uint8]  # [patches, patch size ** 2 * 3], in `token_order`
    # On the host: those of its last tokens, if a later step may need them.
    last_embeddings: Tensor | None = None

    @property
    def end(self) -> int:
        return self.start + self.grid[0] * self.grid[1]


def token_order(grid: Size, merge_size: int) -> NDArray[np.int64]:
    """[patches, 2]: the row and column of each, where a token's patches lie together."""
    rows, columns, down, across = np.indices((grid[1], grid[0], merge_size, merge_size), np.int64)
    return np.stack((rows * merge_size + down, columns * merge_size + across), -1).reshape(-1, 2)


def read_pieces(
    images: Sequence[bytes], starts: Sequence[int], config: ImageConfig, max_model_len: int
) -> list[Piece]:
    files = [ImageFile(data, number) for number, data in enumerate(images, 1)]
    layouts = [layout_of(file, config) for file in files]
    sizes = [it.piece_tokens for it in layouts for _ in range(it.num_pieces)]
    # From the end of each piece to the start of the next, or to the context's end.
    if len(sizes) != len(starts) or min(np.diff([0, *starts, max_model_len]) - [0, *sizes]) < 0:
        raise OctavoError.invalid("prompt.chat", "its images do not fit this worker's model")
    cut = (
        (layout.grid, _patches(pixels, layout.grid, config))
        for layout in layouts
        # Popped, so that only one is ever held at its full size.
        for pixels in _cut(files.pop(0), layout, config.resample)
    )
    return [Piece(start, *piece) for start, piece in zip(starts, cut, strict=True)]


def _cut(file: ImageFile, layout: Layout, resample: int) -> Iterator[NDArray[np.uint8]]:
    """Each piece's pixels, [height, width, 3]."""
    image, (width, height) = file.decode(), layout.piece
    for size in layout.scalings:
        image = image.resize(size, resample)
    for row, column in np.ndindex(layout.tiles[::-1]):
        left, top = column * width, row * height
        yield np.asarray(image.crop((left, top, left + width, top + height)))
    yield np.asarray(image.resize(layout.piece, resample))


def _patches(pixels: NDArray[np.uint8], grid: Size, config: ImageConfig) -> NDArray[np.uint8]:
    (columns, rows), merge, side = grid, config.merge_size, config.patch_size
    # A tile's side need not be whole patches.
    pixels = pixels[: rows * merge * side, : columns * merge * side]
    by_token = pixels.reshape(rows, merge, side, columns, merge, 3 * side)
    return by_token.transpose(0, 3, 1, 4, 2, 5).reshape(-1, 3 * side * side)
