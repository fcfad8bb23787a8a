"""A forward pass as a graph of calls, and the program that runs one."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch.fx.node import map_aggregate

# The module is traced in this dtype, which then stands for the model's own. In any real dtype, a
# cast to the model's dtype could not be told from a cast that names that dtype.
TRACED_DTYPE = torch.float64

Loader = TypeVar("Loader")


class UnsupportedError(Exception):
    """The module does something that cannot be served. The message says what."""


class Operation(ABC, Generic[Loader]):
    """A call to one of our own layers, which has weights to load."""

    @abstractmethod
    def load(self, loader: Loader, by_row: bool) -> Callable[..., Any]:
        """Return a function of the step and the node's arguments."""


@dataclass(eq=False)
class Node:
    """A value in the forward pass. No call changes its arguments, unless nothing else uses them."""

    target: Callable[..., Any] | Operation[Any] | None  # None for an input
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = ()  # with -1 for each size that depends on the number of tokens
    is_activation: bool = False  # whether it depends on the token ids
    by_row: bool = False  # whether it has only the tokens of `step.inputs.last_tokens`

    def __post_init__(self) -> None:
        self.is_activation |= any(it.is_activation for it in self.inputs)

    @property
    def inputs(self) -> list["Node"]:
        found: list[Node] = []
        map_nodes((self.args, self.kwargs), found.append)
        return found

    def become(self, target: Callable[..., Any] | Operation[Any], *args: Any) -> None:
        """Compute the same value in another way."""
        self.target, self.args, self.kwargs = target, args, {}


def map_nodes(nested: Any, function: Callable[[Node], Any]) -> Any:
    return map_aggregate(nested, lambda it: function(it) if isinstance(it, Node) else it)


def ordered(outputs: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """List the nodes that the outputs need, each after its inputs, and none behind a stop."""
    done: dict[Node, None] = {}
    stack = [(node, False) for node in reversed([*outputs])]
    while stack:
        node, is_ready = stack.pop()
        if is_ready or stop(node):
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((it, False) for it in reversed(node.inputs))]
    return [*done]


def users_of(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    users = defaultdict(list)
    for node in nodes:
        for used in node.inputs:
            users[used].append(node)
    return users


class _Call(NamedTuple):
    node: Node
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_operation: bool
    is_flat: bool  # whether every node that it uses is one of `args` itself
    last_uses: list[Node]  # the values to free after it


class Program:
    """Computes some nodes from others. It loads their weights in the order that it uses them.

    What depends on no input is computed here, once, so a run copies nothing from the host.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        loader: object,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._calls: list[_Call] = []
        constants: dict[Node, Any] = {}

        def bind(value: Any) -> Any:
            if isinstance(value, Node):
                return constants.get(value, value)
            if isinstance(value, torch.device):
                return device
            return dtype if value is TRACED_DTYPE else value

        for node in ordered(outputs, inputs.__contains__):
            if node in inputs:
                continue
            if (target := node.target) is None:
                raise UnsupportedError("it changes a tensor through a view of it")
            is_operation = isinstance(target, Operation)
            function = target.load(loader, node.by_row) if isinstance(target, Operation) else target
            args, kwargs = map_aggregate((node.args, node.kwargs), bind)
            used = [it for it in node.inputs if it not in constants]
            if used:
                is_flat = len(used) == sum(isinstance(it, Node) for it in args)
                self._calls.append(_Call(node, function, args, kwargs, is_operation, is_flat, []))
            else:
                constants[node] = function(*[None] * is_operation, *args, **kwargs)
        last_calls = {it: call for call in self._calls for it in call.node.inputs}
        for node, call in last_calls.items():
            if node not in constants and node not in outputs:
                call.last_uses.append(node)
        self._constant_outputs = {it: constants[it] for it in outputs if it in constants}

    def __call__(self, step: object, *given: Any) -> list[Any]:
        values = dict(zip(self._inputs, given, strict=True)) | self._constant_outputs
        for node, function, args, kwargs, is_operation, is_flat, last_uses in self._calls:
            if is_flat:
                args = tuple([values[it] if type(it) is Node else it for it in args])
            else:
                args, kwargs = map_nodes((args, kwargs), values.__getitem__)
            values[node] = function(step, *args) if is_operation else function(*args, **kwargs)
            for used in last_uses:
                del values[used]
        return [values[it] for it in self._outputs]
