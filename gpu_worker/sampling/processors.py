"""Runs custom logits processors: the operator's or the model's by name, and a client's own."""

import logging
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor

from gpu_worker.batch.errors import require
from gpu_worker.batch.slot_options import OptionRow, SlotOptions
from gpu_worker.device.transfer import upload
from gpu_worker.sampling.logits_op import LogitsOp, SamplingStep
from octavo_api.runtime.process import StartupError

ENTRY_POINT_GROUP = "octavo.logits_processors"
# As in TensorRT-LLM, the processor of this name takes all its rows in one call.
_BATCHED_NAME = "batched"

logger = logging.getLogger(__name__)


class Processors(LogitsOp):
    """Calls each named processor as (request number, logits, token ids, stream, client id).

    The logits are float32 [1, 1, vocabulary] on the device, and it edits them in place. The token
    ids are [[prompt + output]]. A batched processor gets a list for each argument but the stream.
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

    def applies(self, options: SlotOptions) -> bool:
        return bool(options.asked.logits_processor)

    def start(self, options: SlotOptions, num_valid_ids: int) -> None:
        require(options.asked.logits_processor in self._by_name, "no such logits_processor")
        options.token_ids = options.first_token_ids.tolist()

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        scores, by_name = step.edit(), defaultdict(list)
        for row in rows:
            by_name[row.options.asked.logits_processor].append(row)
        for name, own in by_name.items():
            function = self._by_name[name]
            is_batched = name == _BATCHED_NAME or bool(getattr(function, "is_batched", False))
            for some in [own] if is_batched else [[row] for row in own]:
                try:
                    _call(function, scores.matrix, some, is_batched)
                except (Exception, SystemExit) as error:
                    logger.exception("logits processor %s failed", name)
                    cause = f"logits processor {name} raised {type(error).__name__}: {error}"
                    step.outputs.add_errors({row.row: cause for row in some})
        scores.sanitize([row.row for row in rows])


class LogitsCallback(LogitsOp):
    """Samples a sequence's next token from the logits that its client has edited and sent back."""

    def applies(self, options: SlotOptions) -> bool:
        return bool(options.edited_logits.size)

    def is_due(self, row: OptionRow) -> bool:
        return self.applies(row.options)

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        scores = step.edit()
        for row in rows:
            scores.matrix[row.row] = upload(row.options.edited_logits, step.device)
            # They serve for one token. A mere slice would keep their memory.
            row.options.edited_logits = row.options.edited_logits[:0].copy()
        scores.sanitize([row.row for row in rows])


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
        [scores[None, row.row : row.row + 1] for row in rows],
        [[row.options.token_ids[:]] for row in rows],
        [options.client_id if options.HasField("client_id") else None for options in asked],
    ]
    numbers, logits, token_ids, client_ids = columns if is_batched else [c[0] for c in columns]
    stream = torch.cuda.current_stream().cuda_stream if scores.is_cuda else None
    function(numbers, logits, token_ids, stream, client_ids)
