"""Works out from an image's size how it is resized and cut into pieces for the vision encoder.

The roundings are those of transformers' image processors, on which the models were trained. The
scheduler needs them to count an image's tokens, and cannot import those, which import torch.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from octavo_api.media.image_files import BYTES_PER_PIXEL, MAX_DECODING_BYTES, ImageFile
from octavo_api.v1.executor_pb2 import ImageConfig

# A width and a height.
Size = tuple[int, int]

_MAX_TILED_EDGE = 4096


class Layout(NamedTuple):
    # The image is resized to each of these in turn, and the tiles are cut from the last.
    scalings: list[Size]
    # This counts the columns and rows of tiles. One more piece always shows the whole image.
    tiles: Size
    # These are the size of each piece in pixels and in tokens.
    piece: Size
    grid: Size
    # This is the most memory that decoding, resizing and cutting the image take.
    peak_bytes: int = 0

    @property
    def num_pieces(self) -> int:
        return math.prod(self.tiles) + 1

    @property
    def piece_tokens(self) -> int:
        return math.prod(self.grid)


def layout_of(file: ImageFile, config: ImageConfig) -> Layout:
    unit = config.patch_size * config.merge_size
    if side := config.tile_size:
        layout = Layout(*_tiled(file.size, config), (side, side), (side // unit, side // unit))
    else:
        columns, rows = (_filling if config.fills_max_pixels else _whole)(file.size, unit, config)
        layout = Layout([], (0, 0), (columns * unit, rows * unit), (columns, rows))
    peak_bytes = max(file.decoding_bytes, _resizing_bytes(file.size, layout))
    if peak_bytes > MAX_DECODING_BYTES:
        problem = f"takes {math.ceil(peak_bytes / 2**20)} MiB to decode and resize"
        raise file.refusal(f"{problem}, and the limit is {MAX_DECODING_BYTES >> 20} MiB")
    return layout._replace(peak_bytes=peak_bytes)


def max_piece_tokens(config: ImageConfig) -> int:
    unit = config.patch_size * config.merge_size
    return (config.tile_size // unit) ** 2 or config.max_pixels // unit**2


def _resizing_bytes(size: Size, layout: Layout) -> int:
    # Pillow resizes in two passes, so a source, a target and a mix of their sides exist at once.
    num_pixels = [
        math.prod(source) + target[0] * source[1] + math.prod(target)
        for source, target in pairwise([size, *layout.scalings, layout.piece])
    ]
    # The tiles exist during the last resize. Turning a piece into patches copies it twice.
    piece_pixels = math.prod(layout.piece)
    num_pixels[-1] += (layout.num_pieces - 1) * piece_pixels
    return BYTES_PER_PIXEL * max(*num_pixels, (layout.num_pieces + 2) * piece_pixels)


def _tiled(size: Size, config: ImageConfig) -> tuple[list[Size], Size]:
    scalings, side = [], config.tile_size
    if config.longest_edge:
        size = _fitted(size, config.longest_edge, 2)
        if config.longest_edge > _MAX_TILED_EDGE:
            size = _fitted(size, _MAX_TILED_EDGE, 1)
        scalings.append(size)
    if not config.splits:
        return scalings, (0, 0)
    width, height = _fitted(size, -(-max(size) // side) * side, side)
    tiles = (-(-width // side), -(-height // side))
    return [*scalings, (tiles[0] * side, tiles[1] * side)], (0, 0) if tiles == (1, 1) else tiles


def _fitted(size: Size, longer: int, multiple: int) -> Size:
    """Scales a size to the given longer side, and rounds the shorter side up to a multiple."""
    ratio = size[0] / size[1]
    shorter = int(longer / ratio if ratio >= 1 else longer * ratio)
    shorter = max(shorter + -shorter % multiple, 1)
    return (longer, shorter) if ratio >= 1 else (shorter, longer)


def _filling(size: Size, unit: int, config: ImageConfig) -> Size:
    """Returns the largest size in tokens that has about the image's shape and fits the area."""
    growth = math.sqrt(config.max_pixels / math.prod(size))
    columns, rows = (math.floor(growth * side / unit) for side in size)
    if columns and rows:
        return columns, rows
    # A very narrow image becomes a single line of tokens.
    length = min(max(size) // min(size), max_piece_tokens(config))
    return (length, 1) if columns else (1, length)


def _whole(size: Size, unit: int, config: ImageConfig) -> Size:
    """Returns the size in tokens that is nearest the image's own, within the bounds on area."""
    area, counts = math.prod(size), [round(side / unit) for side in size]
    if (rounded := math.prod(counts) * unit**2) > config.max_pixels:
        shrink = math.sqrt(area / config.max_pixels)
        counts = [max(math.floor(side / shrink / unit), 1) for side in size]
    elif rounded < config.min_pixels:
        growth = math.sqrt(config.min_pixels / area)
        counts = [math.ceil(side * growth / unit) for side in size]
    return counts[0], counts[1]
