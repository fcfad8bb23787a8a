"""Logits processors: the operator's or the model's own code, which requests choose by name."""

import logging
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor

from gpu_worker.batch.slot_options import OptionRow
from octavo_api.runtime.process import StartupError

ENTRY_POINT_GROUP = "octavo.logits_processors"
# TensorRT-LLM's name for the processor that takes all its rows at once.
_BATCHED_NAME = "batched"

logger = logging.getLogger(__name__)


class Processors:
    """Each is called as (request number, logits, token ids, stream, client id), and edits in place.

    The logits are float32 [1, 1, vocabulary] on the device, and the token ids [[prompt + output]].
    A batched one gets a list for each argument but the stream.
    """

    def __init__(self, settings: Sequence[str]) -> None:
        paths = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
        for setting in settings:
            name, _, path = setting.partition("=")
            if not (name.strip() and path):
                raise StartupError(f"--logits-processor {setting} must be NAME=MODULE:ATTRIBUTE")
            paths[name.strip()] = path.strip()
        self._by_name = {name: _load(name, path) for name, path in paths.items()}

    @property
    def names(self) -> list[str]:
        return sorted(self._by_name)

    def add_defaults(self, by_name: Mapping[str, Callable[..., object]]) -> None:
        self._by_name = {**by_name, **self._by_name}

    def run(self, scores: Tensor, rows: list[OptionRow]) -> dict[int, str]:
        """Returns the cause for each row whose processor failed."""
        by_name = defaultdict(list)
        for row in rows:
            if name := row.options.asked.logits_processor:
                by_name[name].append(row)
        errors: dict[int, str] = {}
        for name, own in by_name.items():
            function = self._by_name[name]
            is_batched = name == _BATCHED_NAME or bool(getattr(function, "is_batched", False))
            for some in [own] if is_batched else [[row] for row in own]:
                try:
                    _call(function, scores, some, is_batched)
                except (Exception, SystemExit) as error:
                    logger.exception("logits processor %s failed", name)
                    cause = f"logits processor {name} raised {type(error).__name__}: {error}"
                    errors |= {row.row: cause for row in some}
        return errors


def _load(name: str, path: str) -> Callable[..., object]:
    try:
        function: Callable[..., object] = pkgutil.resolve_name(path)
    except Exception as error:  # An import can raise anything.
        raise StartupError(f"cannot load logits processor {name} from {path}: {error}") from None
    if not callable(function):
        raise StartupError(f"logits processor {name}: {path} is not callable")
    return function


def _call(
    function: Callable[..., object], scores: Tensor, rows: list[OptionRow], is_batched: bool
) -> None:
    asked = [row.options.asked for row in rows]
    columns: list[Any] = [
        [options.request_number for options in asked],
        [scores[row.row][None, None] for row in rows],
        [[row.options.token_ids[:]] for row in rows],
        [options.client_id if options.HasField("client_id") else None for options in asked],
    ]
    numbers, logits, token_ids, client_ids = columns if is_batched else [c[0] for c in columns]
    stream = torch.cuda.current_stream().cuda_stream if scores.is_cuda else None
    function(numbers, logits, token_ids, stream, client_ids)
