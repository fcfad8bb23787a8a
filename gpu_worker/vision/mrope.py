"""Multimodal RoPE (M-RoPE), where a head's pairs rotate with the time, the row or the column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_worker.layers.rope import Rope
from gpu_worker.vision.pieces import Piece


class Rotations(NamedTuple):
    """Holds RoPE for a prompt's first tokens. A later token's position is its index + `delta`."""

    cos_sin: NDArray[np.float32]  # [tokens, head dim], cosines first
    delta: int

    @classmethod
    def given(cls, pairs: NDArray[np.float32], delta: int) -> "Rotations":
        """Convert a caller's table of [tokens, head dim / 2, 2]."""
        return cls(pairs.transpose(0, 2, 1).reshape(len(pairs), -1), delta)

    @classmethod
    def of(cls, pieces: Sequence[Piece], rope: Rope, sections: Sequence[int]) -> "Rotations":
        """Place each image at one time. The text after it goes on from its last row or column."""
        positions, delta = np.tile(np.arange(pieces[-1].end, dtype=np.float32), (3, 1)), 0
        for piece in pieces:
            cells = np.indices((1, *piece.grid[::-1])).reshape(3, -1)
            positions[:, piece.start : piece.end] = piece.start + delta + cells
            saved = piece.end - piece.start - max(piece.grid)
            positions[:, piece.end :] -= saved
            delta -= saved
        angles = positions.repeat(sections, axis=0).T * rope.frequencies.numpy()
        return cls(np.hstack((np.cos(angles), np.sin(angles))) * np.float32(rope.amplitude), delta)
