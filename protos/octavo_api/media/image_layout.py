"""From an image's size to its pieces, each of which a vision tower reads whole.

The roundings are those of transformers' image processors, on which the models were trained.
"""

import math
from typing import NamedTuple

from octavo_api.media.image_files import ImageFile
from octavo_api.v1.executor_pb2 import ImageConfig

Size = tuple[int, int]  # width and height

_MAX_ASPECT_RATIO = 200
_MAX_TILED_EDGE = 4096


class Layout(NamedTuple):
    scalings: list[Size]  # in order; the tiles are cut after the last
    tiles: Size  # how many; (0, 0) if the only piece is the one that shows the whole image
    piece: Size  # in pixels
    grid: Size  # of a piece's tokens

    @property
    def num_pieces(self) -> int:
        return math.prod(self.tiles) + 1

    @property
    def piece_tokens(self) -> int:
        return math.prod(self.grid)


def layout_of(file: ImageFile, config: ImageConfig) -> Layout:
    unit = config.patch_size * config.merge_size
    if side := config.tile_size:
        scalings, tiles = _tiled(file.size, config)
        return Layout(scalings, tiles, (side, side), (side // unit, side // unit))
    if max(file.size) > _MAX_ASPECT_RATIO * min(file.size):
        raise file.refusal(f"has one side more than {_MAX_ASPECT_RATIO} times the other")
    columns, rows = _whole(file.size, unit, config)
    return Layout([], (0, 0), (columns * unit, rows * unit), (columns, rows))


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
    """With that longer side, and the shorter one rounded up to a multiple."""
    ratio = size[0] / size[1]
    shorter = int(longer / ratio if ratio >= 1 else longer * ratio)
    shorter = max(shorter + -shorter % multiple, 1)
    return (longer, shorter) if ratio >= 1 else (shorter, longer)


def _whole(size: Size, unit: int, config: ImageConfig) -> Size:
    """In tokens: about the image's own size, within the bounds on its area."""
    area, counts = math.prod(size), [round(side / unit) for side in size]
    if (rounded := math.prod(counts) * unit**2) > config.max_pixels:
        shrink = math.sqrt(area / config.max_pixels)
        counts = [max(math.floor(side / shrink / unit), 1) for side in size]
    elif rounded < config.min_pixels:
        growth = math.sqrt(config.min_pixels / area)
        counts = [math.ceil(side * growth / unit) for side in size]
    return counts[0], counts[1]
