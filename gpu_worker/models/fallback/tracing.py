"""Records a skeleton's forward pass as a graph that holds for any batch of tokens.

Its linear modules, norms, attention and experts become our operations, and every other PyTorch call
is kept as it is. It is traced at two lengths, which shows the sizes that depend on the length.
"""

from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface

from gpu_worker.models.fallback import probes
from gpu_worker.models.fallback.graph import TRACED_DTYPE, Node, UnsupportedError, ordered
from gpu_worker.models.fallback.interception import IMPLEMENTATION, Interceptor, LinearCall
from gpu_worker.models.fallback.operations import (
    Attention,
    Constant,
    Matmul,
    Normalize,
    OwnSinks,
    PackHeads,
    Stored,
)
from gpu_worker.models.fallback.skeleton import Skeleton

# These are prime, so a size that is a multiple of one has the tokens as a factor.
_LENGTHS = (19, 23)
_HOST_READS = {
    *("__bool__", "__contains__", "__float__", "__index__", "__int__"),
    *("allclose", "equal", "item", "numpy", "tolist"),
}
_SIZED_BY_VALUES = {"argwhere", "bincount", "masked_select", "nonzero", "unique"}
_CASTS = {"to", "type", "type_as"}
# Attention's other arguments are not tensors, or would change its result.
_HARMLESS_ARGUMENTS = {"position_ids", "cache_position", "s_aux"}
# A larger weight is no router's, and must go through one of our layers.
_MAX_LOOSE_VALUES = 1 << 24


@dataclass(frozen=True)
class Trace:
    """A whole forward pass. The token ids, positions and embeddings have a row for each token."""

    token_ids: Node
    positions: Node
    embeddings: Node
    num_tokens: Node
    num_rows: Node  # It takes the place of `num_tokens` after the last attention layer.
    logits: Node
    embedding_name: str
    embedding_scale: float
    # The module read these values on the host. The graph holds only where they come out the same.
    guards: dict[Node, object]
    idle_modules: tuple[str, ...]  # those that text does not reach


def trace(skeleton: Skeleton) -> Trace:
    modules = skeleton.module.named_modules()
    norms = {part: form for name, part in modules if (form := probes.as_norm(name, part))}
    first, second = (_Tracer(skeleton, length, norms) for length in _LENGTHS)
    result, _ = first.trace(), second.trace()
    if len(first.nodes) != len(second.nodes):
        raise UnsupportedError("its forward pass depends on the number of tokens")
    for node, other in zip(first.nodes, second.nodes, strict=True):
        arguments = (node.args, node.kwargs), (other.args, other.kwargs)
        node.args, node.kwargs = _generalize(*arguments, result.num_tokens)
        node.shape = tuple(map(_general_size, node.shape, other.shape))
    return result


def _general_size(first: int, second: int) -> int:
    return first if first == second else -1 if (first, second) == _LENGTHS else -2


def _generalize(first: Any, second: Any, num_tokens: Node) -> Any:
    """Return the first trace's arguments, with a node for each number that follows the length."""
    general = partial(_generalize, num_tokens=num_tokens)
    if isinstance(first, tuple | list) and len(first) == len(second):
        return (tuple if isinstance(first, tuple) else list)(map(general, first, second))
    if isinstance(first, dict):
        return {key: general(it, second[key]) for key, it in first.items()}
    if isinstance(first, slice):
        return slice(*general(*((it.start, it.stop, it.step) for it in (first, second))))
    if isinstance(first, Node) or first == second:
        return first
    if type(first) is int:
        slope, remainder = divmod(second - first, _LENGTHS[1] - _LENGTHS[0])
        if not remainder:
            return Node(_linear_size, (num_tokens, slope, first - slope * _LENGTHS[0]))
    raise UnsupportedError("its forward pass depends on the number of tokens")


def _linear_size(num_tokens: int, slope: int, offset: int) -> int:
    return slope * num_tokens + offset


def _like(values: Tensor, shape: tuple[int, ...], dtype: torch.dtype, offset: int = 0) -> Tensor:
    converted = values.to(dtype).view(shape)
    return converted + offset if offset else converted


def _on_a_copy(function: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    function(copy := x.clone(), *args, **kwargs)
    return copy


class _Tracer(Interceptor):
    attention_implementation = IMPLEMENTATION

    def __init__(self, skeleton: Skeleton, length: int, norms: dict[nn.Module, Normalize]) -> None:
        super().__init__(skeleton, length)
        self.nodes: list[Node] = []
        self._norms = norms
        self._token_ids = torch.arange(length)[None] % 2
        self._ids_node, self._embeddings = (Node(None, is_activation=True) for _ in range(2))
        self._positions = Node(None, shape=(-1,))
        self._values: MutableMapping[Tensor, Node] = WeakTensorKeyDictionary()
        # A mask has transformers' function for it, until a layer uses it, and then its window.
        self._windows: MutableMapping[Tensor, Callable[..., Tensor] | int] = (
            WeakTensorKeyDictionary()
        )
        self._positional = {self._positions}
        self._guards: dict[Node, object] = {}

    def trace(self) -> Trace:
        embedding = self._skeleton.module.get_input_embeddings()
        self._add(self._token_ids, _like, self._ids_node, (1, -1), torch.int64)
        with ExitStack() as stack:
            self._register(stack, AttentionInterface, self._attention)
            self._register(stack, AttentionMaskInterface, self._mask)
            forwards = dict.fromkeys(self._norms, self._norm) | {embedding: self._embed}
            for part, forward in forwards.items():
                vars(part)["forward"] = partial(forward, part, part.forward)
                stack.callback(vars(part).pop, "forward")
            logits = self._node(self.run(self._token_ids))
        self._ids_node.shape, self._embeddings.shape = (-1,), (1, -1, embedding.weight.shape[1])
        scale = getattr(embedding, "scalar_embed_scale", getattr(embedding, "embed_scale", 1.0))
        inputs = self._ids_node, self._positions, self._embeddings, Node(None), Node(None)
        return Trace(
            *inputs,
            logits,
            self._names[embedding],
            float(scale),
            self._guards,
            self._idle_modules(),
        )

    def _node(self, tensor: Tensor) -> Node:
        if tensor not in self._values:
            if name := self._tensor_names.get(id(tensor)):
                default = self._skeleton.defaults.get(name)
                default_op = None if default is None else Constant(default)
                is_float32 = tensor.dtype == torch.float32
                self._add(tensor, Stored(name, tuple(tensor.shape), is_float32, default_op))
            else:
                self._add(tensor, Constant(tensor))
        return self._values[tensor]

    def _as_nodes(self, nested: Any) -> Any:
        def convert(it: Any) -> Any:
            if isinstance(it, Tensor):
                return self._node(it)
            if isinstance(it, float) and abs(it) == torch.finfo(TRACED_DTYPE).max:
                return it * torch.inf
            return torch.device(it) if isinstance(it, str) and it == "cpu" else it

        return map_aggregate(nested, convert)

    def _add(self, result: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record that the target gives this result, and return the result."""
        self._record(result, Node(target, self._as_nodes(args), dict(self._as_nodes(kwargs))))
        return result

    def _record(self, result: Any, node: Node) -> None:
        self.nodes.append(node)
        if not self._positional.isdisjoint(node.inputs):
            self._positional.add(node)
        if isinstance(result, Tensor):
            node.shape, self._values[result] = tuple(result.shape), node
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                self._record(part, Node(getitem, (node, index)))

    def _lead(self, x: Tensor, num_last: int = 1) -> tuple[int, ...]:
        return tuple(-1 if it == self._num_tokens else it for it in x.shape[: x.ndim - num_last])

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name, first = getattr(function, "__name__", ""), args[0] if args else None
        if name.startswith("conv") or name == "unfold":
            raise UnsupportedError("is a convolution or a recurrent layer, which keeps a state")
        version = first._version if isinstance(first, Tensor) else None
        result = function(*args, **kwargs)
        if isinstance(first, Tensor) and first._version != version:
            self._write(first, function, args, kwargs)
            recorded = first
        elif name in _HOST_READS:
            self._guard(Node(function, self._as_nodes(args), dict(self._as_nodes(kwargs))), result)
            return result
        elif not _has_tensors(result) or (result is first and name not in _CASTS):
            return result
        else:
            # A tensor's strides may differ when the graph runs.
            is_view = function is Tensor.view and not isinstance(args[-1], torch.dtype)
            self._add(result, Tensor.reshape if is_view else function, *args, **kwargs)
            recorded = result
        self._check_call(name, args, self.nodes[-1])
        if isinstance(recorded, Tensor):
            self._find_positions(recorded)
        return result

    def _write(
        self, changed: Tensor, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> None:
        """Record an in-place call as one that makes a new value, also of a tensor that it views."""
        view, base = self._node(changed), changed._base
        self._add(changed, partial(_on_a_copy, function), *args, **kwargs)
        if base is None:
            return
        if view.target is Tensor.__getitem__ and view.args[0] is self._node(base):
            write = partial(_on_a_copy, Tensor.__setitem__)
            self._add(base, write, base, view.args[1], changed)
        else:
            self._values[base] = Node(None)  # No program can use this.

    def _check_call(self, name: str, args: Any, node: Node) -> None:
        # Setting the masked places to one number needs no count of them.
        is_scatter = name == "__setitem__" and isinstance(args[2], Tensor)
        index = args[1] if name == "__getitem__" or is_scatter else ()
        parts = index if isinstance(index, tuple) else (index,)
        is_masked = any(isinstance(it, Tensor) and it.dtype == torch.bool for it in parts)
        is_sized = name in _SIZED_BY_VALUES or (name == "where" and len(args) == 1)
        if node.is_activation and (is_masked or is_sized):
            raise UnsupportedError("selects by its values, outside the experts interface")
        is_matmul = name in ("linear", "matmul", "addmm", "bmm", "einsum")
        for used in (it for it in args if is_matmul and isinstance(it, Tensor)):
            is_large = used.numel() > _MAX_LOOSE_VALUES or used.ndim > 2
            if is_large and id(used) in self._tensor_names:
                raise UnsupportedError("multiplies by a weight that is no linear module's")

    def _guard(self, node: Node, result: object) -> None:
        if node.is_activation or any(isinstance(it.target, Stored) for it in ordered([node])):
            raise UnsupportedError("reads a tensor on the host, which a step cannot wait for")
        self._record(None, node)
        self._guards[node] = result

    def _find_positions(self, result: Tensor) -> None:
        """Models count their tokens in many ways. Any such count becomes the step's positions."""
        node = self._node(result)
        if node.is_activation or node in self._positional or result.numel() != self._num_tokens:
            return
        offsets = (
            result.flatten() - torch.arange(self._num_tokens)
            if result.dtype != torch.bool
            else None
        )
        if offsets is not None and torch.equal(offsets, offsets[:1].round().expand_as(offsets)):
            node.become(
                _like, self._positions, self._lead(result, 0), result.dtype, int(offsets[0])
            )
            self._positional.add(node)

    def _embed(self, part: nn.Module, forward: Callable[..., Tensor], ids: Tensor) -> Tensor:
        with self._paused():
            if not torch.equal(ids, self._token_ids):
                raise UnsupportedError("embeds other ids than the prompt's")
            result = forward(ids)
            self._values[result] = self._embeddings
        return result

    def _norm(
        self, part: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        form = self._norms[part]
        with self._paused():
            x = args[0] if len(args) == 1 and not kwargs else None
            if x is not None and x.dtype == TRACED_DTYPE and self._node(x).is_activation:
                form = replace(form, is_by_token=x.numel() == self._num_tokens * form.size)
                result: Tensor = self._add(torch.zeros_like(x), form, x)
                return result
        return forward(*args, **kwargs)

    def _linear(self, call: LinearCall) -> Tensor:
        name, x, num_outputs, has_bias, is_transposed = call
        parts = ((name, num_outputs),)
        matmul = Matmul(parts, x.shape[-1], has_bias, is_transposed, self._lead(x))
        result: Tensor = self._add(x.new_zeros(*x.shape[:-1], num_outputs), matmul, x)
        return result

    def _experts(self, module: nn.Module, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        form = probes.as_experts(self._names[module], module)
        if x.shape != (self._num_tokens, form.sizes.hidden_size):
            raise UnsupportedError("gives its experts something other than the tokens")
        result: Tensor = self._add(torch.zeros_like(x), form, x, ids, shares)
        return result

    def _mask(self, mask_function: Callable[..., Tensor], **_: object) -> Tensor:
        mask = torch.zeros(1, 1, self._num_tokens, self._num_tokens, dtype=TRACED_DTYPE)
        self._windows[mask] = mask_function
        return mask

    def _attention(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        if attention_mask is None or attention_mask not in self._windows:
            raise UnsupportedError("is not causal, or has a mask or a bias of its own")
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _HARMLESS_ARGUMENTS:
                raise UnsupportedError(f"gives attention a tensor of its own, {name}")
        (_, num_heads, length, head_dim), value_dim = query.shape, value.shape[3]
        is_paired = key.shape == (1, value.shape[1], length, head_dim)
        if length != self._num_tokens or not is_paired or value_dim > head_dim or head_dim % 2:
            raise UnsupportedError("has keys or values of a shape that the KV cache cannot hold")
        attention = Attention(
            num_heads,
            key.shape[1],
            head_dim,
            value_dim,
            scale=float(options.get("scaling") or head_dim**-0.5),
            window=self._window(attention_mask),
            soft_cap=float(options.get("softcap") or 0),
        )
        parts = [
            self._add(it.transpose(1, 2), Tensor.transpose, it, 1, 2) for it in (query, key, value)
        ]
        inputs = [self._add(torch.zeros(length, 1), PackHeads(head_dim), *parts)]
        if (sinks := options.get("s_aux")) is not None:
            inputs.append(self._add(sinks.clone(), OwnSinks(), sinks))
        return self._add(query.new_zeros(1, length, num_heads, value_dim), attention, *inputs), None

    def _window(self, mask: Tensor) -> int:
        """A mask is probed only once a layer uses it, as some models make masks that none does."""
        if callable(known := self._windows[mask]):
            known = probes.window_of(known, self._skeleton.max_positions)
            self._windows[mask] = known
        return known


def _has_tensors(result: Any) -> bool:
    parts = result if isinstance(result, tuple | list) else (result,)
    return any(isinstance(it, Tensor) for it in parts)
