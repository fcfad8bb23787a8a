"""Runs a skeleton while catching its matmuls, its experts and its attention."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig
from transformers.integrations.moe import ExpertsInterface

from gpu_worker.models.fallback.graph import TRACED_DTYPE, UnsupportedError
from gpu_worker.models.fallback.skeleton import Skeleton

# Our functions have this name in transformers' interfaces.
IMPLEMENTATION = "octavo"


class LinearCall(NamedTuple):
    name: str  # of the module
    x: Tensor
    num_outputs: int
    has_bias: bool
    is_transposed: bool


class Interceptor(TorchFunctionMode, ABC):
    """Sees every PyTorch call of one forward pass over a single sequence."""

    attention_implementation = "eager"

    def __init__(self, skeleton: Skeleton, num_tokens: int) -> None:
        super().__init__()
        self._skeleton, self._num_tokens = skeleton, num_tokens
        self._names = {part: name for name, part in skeleton.module.named_modules()}
        self._tensor_names = {id(it): name for name, it in reversed(skeleton.stand_ins.items())}
        self._running: list[nn.Module] = []
        self._called: set[nn.Module] = set()
        self._is_paused = False

    @abstractmethod
    def _linear(self, call: LinearCall) -> Tensor: ...

    @abstractmethod
    def _experts(self, module: nn.Module, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor: ...

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def run(self, token_ids: Tensor) -> Tensor:
        """Return the logits, [1, tokens, vocabulary]."""
        module = self._skeleton.module
        for part in module.modules():
            if isinstance(config := getattr(part, "config", None), PreTrainedConfig):
                config._attn_implementation_internal = self.attention_implementation
                config._experts_implementation_internal = IMPLEMENTATION
        with ExitStack() as stack:
            self._register(stack, ExpertsInterface, self._experts)
            for part in module.modules():
                stack.enter_context(part.register_forward_pre_hook(self._enter))
                stack.enter_context(part.register_forward_hook(self._leave))
            stack.enter_context(self)
            mask = torch.ones(1, self._num_tokens, dtype=torch.int64, device="cpu")
            try:
                logits: Tensor = module(
                    input_ids=token_ids, attention_mask=mask, use_cache=False, return_dict=True
                ).logits
            except UnsupportedError as error:
                raise UnsupportedError(f"{self._place} {error}") from None
        return logits

    def _register(self, stack: ExitStack, interface: Any, function: Callable[..., Any]) -> None:
        """Put a function in one of transformers' interfaces, whose own calls are not caught."""
        interface.register(IMPLEMENTATION, partial(self._while_paused, function))
        stack.callback(interface.register, IMPLEMENTATION, None)

    @property
    def _place(self) -> str:
        return self._names.get(self._running[-1]) or "its forward pass"

    def _idle_modules(self) -> tuple[str, ...]:
        """Name the largest parts of the module of which nothing has run."""
        names = {name for part, name in self._names.items() if part in self._called}
        busy = {name.rsplit(".", n)[0] for name in names for n in range(name.count(".") + 1)}
        return tuple(
            it for it in self._names.values() if it not in busy and it.rpartition(".")[0] in busy
        )

    def _enter(self, part: nn.Module, args: object) -> None:
        self._running.append(part)
        self._called.add(part)

    def _leave(self, part: nn.Module, args: object, result: object) -> None:
        self._running.pop()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _while_paused(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._paused():
            return function(*args, **kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._is_paused:
            return func(*args, **kwargs or {})
        if not kwargs and (call := self._as_linear(func, args)):
            return self._linear(call)
        return self._call(func, args, kwargs or {})

    def _as_linear(self, function: Callable[..., Any], args: Any) -> LinearCall | None:
        """Recognise a module that multiplies each token by its own weight, in the model's dtype."""
        if not self._running:
            return None
        part, is_transposed = self._running[-1], function is torch.addmm
        weight: Any = part._parameters.get("weight")
        x: Any
        used: Any
        if function is F.linear:
            x, used, bias = (*args, None)[:3]
        elif is_transposed:
            bias, x, used = args
        elif function is Tensor.matmul and isinstance(part, nn.Linear):
            # Falcon multiplies by a transposed view, and adds its bias afterwards.
            is_view = args[1] is not weight and args[1].data_ptr() == weight.data_ptr()
            x, used, bias = args[0], weight if is_view else args[1], None
        else:
            return None
        is_own = used is weight and (bias is None or bias is getattr(part, "bias", None))
        if not is_own or used.dtype != TRACED_DTYPE or x.shape[:-1].numel() != self._num_tokens:
            return None
        num_outputs = used.shape[is_transposed]
        return LinearCall(self._names[part], x, num_outputs, bias is not None, is_transposed)
