"""Static trees, written as paths of ranks: [0, 1] is the best token, then the second best."""

import heapq
import json
import math
from dataclasses import dataclass
from itertools import accumulate

from octavo_api.runtime.process import StartupError
from octavo_api.wire.limits import MAX_DRAFT_TOKENS

Path = tuple[int, ...]

DEFAULT_TREE_DRAFTS = 31
MAX_DEPTH = 16
_MAX_RANK = 64


@dataclass(frozen=True)
class StaticTree:
    paths: list[Path]  # by node, likeliest first; the root's is empty

    @property
    def parents(self) -> list[int]:
        return [self.paths.index(path[:-1]) for path in self.paths]

    @property
    def depth(self) -> int:
        return max(map(len, self.paths))

    @property
    def depths_needed(self) -> list[int]:
        """List, for each number of drafts, the depth that the tree's first so many nodes reach."""
        return list(accumulate(map(len, self.paths), max))

    def level(self, depth: int) -> list[int]:
        return [node for node, path in enumerate(self.paths) if len(path) == depth]


def read_tree(flag: str, text: str | None, max_depth: int, max_drafts: int | None) -> StaticTree:
    """Parse a tree, which may list only its leaves. With no text, take the likeliest paths."""
    if text is None:
        return StaticTree(_likeliest(max_depth, max_drafts or DEFAULT_TREE_DRAFTS))
    paths = {path[:length] for path in _parse(flag, text) for length in range(len(path) + 1)}
    if len(paths) - 1 > MAX_DRAFT_TOKENS:
        raise StartupError(
            f"{flag} has {len(paths) - 1} nodes, and the limit is {MAX_DRAFT_TOKENS}"
        )
    if (depth := max(map(len, paths))) > max_depth:
        raise StartupError(f"{flag} has a path of {depth} ranks, and there are {max_depth} heads")
    ordered = sorted(paths, key=lambda path: (_surprise(path), path))
    return StaticTree(ordered[: 1 + (max_drafts or MAX_DRAFT_TOKENS)])


def _parse(flag: str, text: str) -> list[Path]:
    def is_path(value: object) -> bool:
        if not (isinstance(value, list) and 0 < len(value) <= MAX_DEPTH):
            return False
        return all(type(rank) is int and 0 <= rank < _MAX_RANK for rank in value)

    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    if not (isinstance(values, list) and values and all(map(is_path, values))):
        raise StartupError(
            f"{flag} must be a list of paths such as [[0],[0,0],[1]], each with 1 to {MAX_DEPTH} "
            f"ranks from 0 to {_MAX_RANK - 1}, not {text[:200]!r}"
        )
    return [tuple(path) for path in values]


def _surprise(path: Path) -> float:
    """Estimate a path's negative log-probability.

    A head's best token is taken to be right 6 times in 10, and its others less often by the square
    of their rank.
    """
    return sum(math.log((rank + 1) ** 2 / 0.6) for rank in path)


def _likeliest(max_depth: int, count: int) -> list[Path]:
    paths: list[Path] = [()]
    heap: list[tuple[float, Path]] = [(_surprise((0,)), (0,))]
    while heap and len(paths) <= count:
        _, path = heapq.heappop(heap)
        paths.append(path)
        for other in ((*path, 0), (*path[:-1], path[-1] + 1)):
            if len(other) <= max_depth and other[-1] < _MAX_RANK:
                heapq.heappush(heap, (_surprise(other), other))
    return paths
