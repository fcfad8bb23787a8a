"""Multimodal RoPE (M-RoPE), where a head's pairs rotate with the time, the row or the column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_worker.layers.rope import Rope, rope_key
from gpu_worker.loading.config import Config
from gpu_worker.vision.pieces import Piece

_SECTIONS = "mrope_section"


def without_mrope(text: Config) -> Config:
    """Return a language model's config with the plain RoPE to which M-RoPE reduces for text."""
    key = rope_key(text)
    plain = {
        name: "default" if value == "mrope" else value
        for name, value in text.section(key).values.items()
        if name not in (_SECTIONS, "mrope_interleaved")
    }
    return text.with_values({key: plain})


def consecutive_axes(text: Config, default: list[int], num_pairs: int) -> tuple[int, ...]:
    """Return each pair's axis as Qwen2-VL has it: time, rows and columns each have one run."""
    rope = text.section(rope_key(text))
    sections = _read_sections(rope, default)
    if sum(sections) != num_pairs:
        rope.refuse(_SECTIONS, f"expected three counts that total {num_pairs}")
    return tuple(np.arange(3).repeat(sections).tolist())


def interleaved_axes(text: Config, default: list[int], num_pairs: int) -> tuple[int, ...]:
    """Return each pair's axis as Qwen3-VL has it: they take turns, and time gets the rest."""
    sections = _read_sections(text.section(rope_key(text)), default)
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(num_pairs))


def _read_sections(rope: Config, default: list[int]) -> list[int]:
    sections: list[int] = rope.values.get(_SECTIONS, default)
    is_sound = isinstance(sections, list) and all(type(it) is int and it >= 0 for it in sections)
    if not (is_sound and len(sections) == 3):
        rope.refuse(_SECTIONS, "expected three counts")
    return sections


class Rotations(NamedTuple):
    """Holds RoPE for a prompt's first tokens. A later token's position is its index + `delta`."""

    cos_sin: NDArray[np.float32]  # [tokens, 2 * pairs], cosines first
    delta: int

    @classmethod
    def given(cls, pairs: NDArray[np.float32], delta: int) -> "Rotations":
        """Convert a caller's table of [tokens, head dim / 2, 2]."""
        return cls(pairs.transpose(0, 2, 1).reshape(len(pairs), -1), delta)

    @classmethod
    def of(cls, pieces: Sequence[Piece], rope: Rope, axes: Sequence[int]) -> "Rotations":
        """Place each image at one time. The text after it goes on from its last row or column."""
        positions, delta = np.tile(np.arange(pieces[-1].end, dtype=np.float32), (3, 1)), 0
        for piece in pieces:
            cells = np.indices((1, *piece.grid[::-1])).reshape(3, -1)
            positions[:, piece.start : piece.end] = piece.start + delta + cells
            saved = piece.end - piece.start - max(piece.grid)
            positions[:, piece.end :] -= saved
            delta -= saved
        angles = positions[list(axes)].T * rope.frequencies.numpy()
        return cls(np.hstack((np.cos(angles), np.sin(angles))) * np.float32(rope.amplitude), delta)
