"""Rewrites a traced graph to use our fused kernels, and divides its matmuls among the ranks.

The calls between two matmuls are replaced only if, on random inputs, they give what the kernel
gives. Whatever is not recognised stays as it was traced, and runs whole on every rank.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import permutations
from operator import getitem
from typing import TypeVar

import torch
from torch import Tensor

from gpu_worker.layers.rope import Rope
from gpu_worker.models.fallback.graph import (
    Node,
    Operation,
    UnsupportedError,
    map_nodes,
    ordered,
    users_of,
)
from gpu_worker.models.fallback.operations import (
    AddAndNormalize,
    Attention,
    Constant,
    LastTokens,
    Loader,
    Matmul,
    MixExperts,
    Mlp,
    Normalize,
)
from gpu_worker.models.fallback.probes import NUM_PROBES, agree, random_rows
from gpu_worker.models.fallback.tracing import Trace
from octavo_kernels.attention import rope_and_write_kv
from octavo_kernels.elementwise import activate
from octavo_kernels.elementwise.activation_kinds import GEGLU, SWIGLU

# A narrower matmul, such as a gate with one output, is not worth quantising.
_MIN_QUANTIZED_OUTPUTS = 16

Form = TypeVar("Form")
Users = dict[Node, list[Node]]


class Fuser:
    def __init__(self, trace: Trace, output: Node, loader: Loader, max_positions: int) -> None:
        """`output` is the head's input, and the loader reads stand-ins in float32."""
        self._trace, self._output, self._loader = trace, output, loader
        self._max_positions = max_positions
        # These run from the first position to the last, so a late change of scale shows.
        self._positions = (max_positions ** torch.linspace(0, 1, NUM_PROBES).double()).int() - 1
        self._positions[-1] = max_positions - 1
        self._rope = cache(self._make_rope)
        # An attention layer whose RoPE is fused takes its heads straight from these nodes.
        self._sources: dict[Node, list[Node]] = {}

    def fuse(self) -> Node:
        """Rewrite the graph, and return the node that gives the head's input for the rows."""
        self._mark_sensitive()
        layers = self._all(Attention)
        if not layers:
            raise UnsupportedError("no layer of it uses transformers' attention interface")
        for index, node in enumerate(layers):
            node.target = replace(_form(node, Attention), layer=index)
            self._fuse_rope(node)
        users = users_of(ordered([self._output]))
        for node in layers:
            self._fuse_projections(node, users)
        for node in self._all(Matmul):
            self._fuse_into(node, users)
        self._join_siblings()
        output = self._keep_last_tokens(layers[-1])
        _fuse_residuals(ordered([output]))
        return output

    def _all(self, kind: type) -> list[Node]:
        return [it for it in ordered([self._output]) if isinstance(it.target, kind)]

    def _mark_sensitive(self) -> None:
        """Keep routers unquantised. A module that runs twice cannot be streamed, so mark it too."""
        choices = [it.args[1] for it in self._all(MixExperts)]
        routers = set(ordered(choices, _is_layer))
        matmuls = {it: _form(it, Matmul) for it in self._all(Matmul)}
        calls = Counter(form.parts for form in matmuls.values())
        for node, form in matmuls.items():
            if node in routers or calls[form.parts] > 1 or node.shape[-1] < _MIN_QUANTIZED_OUTPUTS:
                node.target = replace(form, is_sensitive=True)

    def _try(
        self, inputs: Sequence[Node], values: Sequence[Tensor], outputs: Sequence[Node]
    ) -> list[Tensor]:
        """Compute some nodes from others, each of which is given as [probes, width]."""
        trace = self._trace
        program = self._loader.program([*inputs, trace.positions, trace.num_tokens], [*outputs])
        shaped = (x.view(_probe_shape(it, x)) for it, x in zip(inputs, values, strict=True))
        return program(None, *shaped, self._positions, NUM_PROBES)

    def _fuse_rope(self, node: Node) -> None:
        """Leave the heads' norms and RoPE to the kernel that writes the KV, if it can do them."""
        form, pack = _form(node, Attention), node.args[0]

        def stop(it: Node) -> bool:
            is_head_norm = isinstance(it.target, Normalize) and it.target.size == form.head_dim
            return _is_layer(it) and not is_head_norm

        regions = [ordered([it], stop) for it in pack.args]
        found = [[it for it in region if stop(it)] for region in regions]
        if form.value_dim != form.head_dim or any(len(it) != 1 for it in found):
            return
        sources = list(dict.fromkeys(it[0] for it in found))
        widths = _head_widths(form)
        shapes = [(1, -1, it) for it in (widths if len(sources) > 1 else [sum(widths)])]
        if [it.shape for it in sources] != shapes:
            return
        qkv = random_rows(sum(widths))
        parts = qkv.split([it[-1] for it in shapes], dim=1)
        expected = [it[0] for it in self._try(sources, [it.clone() for it in parts], pack.args)]
        for candidate in self._candidates(form, regions, qkv, expected[1]):
            q, k, v = self._turned(candidate, qkv)
            gain = _gain(q[0], expected[0][0])
            if all(map(agree, (gain * q, k, v), expected)):
                node.target = replace(candidate, scale=gain * form.scale)
                heads = sources if len(sources) > 1 else _split(sources[0], widths)
                shape = (-1, form.head_dim)
                pack.args = tuple(Node(Tensor.unflatten, (it, 2, shape)) for it in heads)
                self._sources[node] = sources
                return

    def _candidates(
        self, form: Attention, regions: list[list[Node]], qkv: Tensor, keys: Tensor
    ) -> Iterator[Attention]:
        targets = (it.target for region in regions[:2] for it in region)
        norms = [it for it in targets if isinstance(it, Normalize) and it.size == form.head_dim]
        if [it.kind for it in norms] == ["rms", "rms"]:
            # The kernel applies no adapter's norms, so they must not be offered to adapters.
            form = replace(form, head_norms=tuple(replace(it, is_by_token=False) for it in norms))
        yield form
        # The first probe is at position 0, where RoPE only scales.
        amplitude = _gain(self._turned(form, qkv)[1][0, :, :2], keys[0, :, :2])
        constants = (it.target.value for it in regions[1] if isinstance(it.target, Constant))
        for frequencies in constants:
            if frequencies.ndim == 1 and 2 * len(frequencies) <= form.head_dim:
                for sign, is_interleaved in ((1, False), (1, True), (-1, False)):
                    values = tuple((sign * frequencies.float()).tolist())
                    yield replace(form, rope=self._rope(values, amplitude, is_interleaved))

    def _make_rope(self, values: tuple[float, ...], amplitude: float, is_interleaved: bool) -> Rope:
        """Layers that are given the same object share its table."""
        return Rope(torch.tensor(values), self._max_positions, amplitude, is_interleaved)

    def _turned(self, form: Attention, qkv: Tensor) -> list[Tensor]:
        """Return the queries, keys and values that our kernel makes, each [probes, heads, size]."""
        rope_and_write_kv(
            qkv := qkv.clone(),
            torch.arange(NUM_PROBES, dtype=torch.int32),
            torch.arange(NUM_PROBES, dtype=torch.int32),
            cache := torch.zeros(NUM_PROBES, 2, form.num_kv_heads, 1, form.head_dim),
            form.rope.at(self._positions) if form.rope else None,
            form.head_norm(self._loader),
        )
        queries = qkv.unflatten(1, (-1, form.head_dim))[:, : form.num_heads]
        return [queries, cache[:, 0, :, 0], cache[:, 1, :, 0]]

    def _fuse_projections(self, node: Node, users: Users) -> None:
        """Make the queries, keys and values of the rank's heads in one matmul."""
        form, sources = _form(node, Attention), self._sources.get(node, [])
        joined = _joined(sources)
        if joined and all(self._feeds_only(it, node.args[0], users) for it in sources):
            sections = _head_widths(form) if len(sources) == 1 else ()
            split = replace(joined, split="outputs", unit=form.head_dim, sections=sections)
            node.args[0].become(split, *sources[0].args)

    def _feeds_only(self, source: Node, consumer: Node, users: Users) -> bool:
        """Say whether the consumer is the only layer that the source's value reaches."""
        pending, seen = [source], {consumer}
        while pending:
            node = pending.pop()
            if node is self._output or (node is not source and _is_layer(node)):
                return False
            pending += set(users[node]) - seen
            seen.update(users[node])
        return True

    def _fuse_into(self, node: Node, users: Users) -> None:
        """Make a matmul row-parallel if it ends an attention block or an MLP."""
        form, (x,) = _form(node, Matmul), node.args
        sources = [it for it in ordered([x], _is_layer) if _is_layer(it)]
        if form.split != "none" or not all(self._feeds_only(it, node, users) for it in sources):
            return
        down = replace(form, split="inputs")
        if len(sources) == 1 and isinstance(attention := sources[0].target, Attention):
            y = random_rows(attention.num_heads * attention.value_dim)
            if agree(y, self._try(sources, [y.clone()], [x])[0]):
                sources[0].target = replace(attention, feeds_split_matmul=True)
                node.become(down, *sources)
        elif _joined(sources):
            self._fuse_mlp(node, down, sources)

    def _fuse_mlp(self, node: Node, down: Matmul, sources: list[Node]) -> None:
        width, (x,) = down.num_inputs, node.args
        widths = [it.shape[-1] for it in sources]
        if widths not in ([width], [width, width], [2 * width]):
            return
        y = random_rows(sum(widths))
        # A gated MLP has twice the width, and either of two modules may be its gate.
        for order in permutations(sources) if sum(widths) > width else ():
            (expected,) = self._try(order, y.clone().split(widths, dim=1), [x])
            for activation in (SWIGLU, GEGLU):
                if agree(activate(y, activation), expected) and (joined := _joined(order)):
                    sections = (width, width) if len(order) == 1 else ()
                    gate_up = replace(joined, split="outputs", sections=sections)
                    node.become(Mlp(gate_up, down, activation), *order[0].args)
                    return
        if set(widths) == {width} and self._is_by_channel(sources, x):
            for it in sources:
                it.target = replace(_form(it, Matmul), split="outputs")
            node.target = down

    def _is_by_channel(self, sources: list[Node], output: Node) -> bool:
        """Say whether an activation treats every channel alike, and each by itself."""
        whole = [random_rows(it.shape[-1], seed) for seed, it in enumerate(sources)]
        (expected,) = self._try(sources, whole, [output])
        try:
            (part,) = self._try(sources, [it[:, 1::2].contiguous() for it in whole], [output])
        except RuntimeError:  # It has a size or a weight that only the whole width fits.
            return False
        return agree(part.reshape(NUM_PROBES, -1), expected[..., 1::2])

    def _join_siblings(self) -> None:
        """Fuse the remaining matmuls that share an input."""
        siblings = defaultdict(list)
        for node in self._all(Matmul):
            if (form := _form(node, Matmul)).split == "none" and not form.is_sensitive:
                siblings[node.args[0], form.has_bias, form.is_transposed].append(node)
        for nodes in siblings.values():
            if len(nodes) > 1:
                parts = _split(Node(_joined(nodes), nodes[0].args), [it.shape[-1] for it in nodes])
                for node, part in zip(nodes, parts, strict=True):
                    node.become(getitem, *part.args)

    def _keep_last_tokens(self, last_layer: Node) -> Node:
        """After the last attention layer, only the tokens that get logits go on."""
        trace, later = self._trace, {last_layer}
        output = Node(Tensor.flatten, (self._output, 0, -2))
        if _form(last_layer, Attention).feeds_split_matmul:
            last_layer.shape = (-1, math.prod(last_layer.shape[2:]))

        @cache
        def narrowed(node: Node) -> Node:
            if node.by_row:
                return node
            if node is trace.num_tokens:
                return trace.num_rows
            if node.shape.count(-1) == 1 and -2 not in node.shape:
                select = LastTokens(node.shape.index(-1))
                return Node(select, (node,), shape=node.shape, by_row=True)
            if node.is_activation and (node.shape or isinstance(node.target, Operation)):
                raise UnsupportedError("its last layer does not keep a row for each token")
            # This is a constant, a size or a group of tensors, so the rows compute it again.
            args, kwargs = map_nodes((node.args, node.kwargs), narrowed)
            return replace(node, args=args, kwargs=kwargs) if node.inputs else node

        for node in ordered([output]):
            if not later.isdisjoint(node.inputs):
                node.args, node.kwargs = map_nodes((node.args, node.kwargs), narrowed)
                node.by_row = True
                later.add(node)
        return output


def _fuse_residuals(nodes: list[Node]) -> None:
    """Fuse each addition to the residual with the norm that follows it."""
    users, places = users_of(nodes), {node: index for index, node in enumerate(nodes)}
    owned = {it for it in nodes if it.target is None or isinstance(it.target, Operation)}
    for node in nodes:
        if node.target is not Tensor.add or node.kwargs or len(node.inputs) != 2:
            continue
        owned.add(node)
        norm = next((it for it in users[node] if isinstance(it.target, Normalize)), None)
        if norm is None or not (form := _form(norm, Normalize)).is_by_token:
            continue
        if norm.by_row != node.by_row or any(it.shape != node.shape for it in node.args):
            continue
        for residual, x in (node.args, node.args[::-1]):
            # The kernel overwrites the residual, so nothing may read it later, or be a view of it.
            others = [it for it in users[residual] if it is not node]
            is_free = all(it in owned and places[it] < places[node] for it in others)
            if residual in owned and residual.is_activation and is_free:
                both = Node(AddAndNormalize(form), (residual, x), by_row=node.by_row)
                norm.become(getitem, both, 0)
                node.become(getitem, both, 1)
                break


def _form(node: Node, kind: type[Form]) -> Form:
    assert isinstance(node.target, kind)
    return node.target


def _is_layer(node: Node) -> bool:
    """Say whether the value comes from the embedding or one of our layers."""
    return node.is_activation and (node.target is None or isinstance(node.target, Operation))


def _joined(nodes: Sequence[Node]) -> Matmul | None:
    """Return one matmul that does these nodes' work, if they are whole matmuls of one input."""
    targets = (it.target for it in nodes)
    forms = [it for it in targets if isinstance(it, Matmul) and it.split == "none"]
    kinds = {replace(it, parts=()) for it in forms}
    if len(forms) < len(nodes) or len(kinds) != 1 or len({it.args for it in nodes}) > 1:
        return None
    return replace(forms[0], parts=tuple(part for it in forms for part in it.parts))


def _split(whole: Node, widths: Sequence[int]) -> list[Node]:
    parts = Node(Tensor.split, (whole, widths, -1))
    return [Node(getitem, (parts, index)) for index in range(len(widths))]


def _probe_shape(node: Node, rows: Tensor) -> tuple[int, ...]:
    """A matmul's output may be tried at less than its whole width."""
    return (*node.shape[:-1], rows.shape[1]) if isinstance(node.target, Matmul) else node.shape


def _head_widths(form: Attention) -> tuple[int, ...]:
    return tuple(form.head_dim * it for it in (form.num_heads, *[form.num_kv_heads] * 2))


def _gain(ours: Tensor, theirs: Tensor) -> float:
    """Return the factor that best turns ours into theirs, without the noise in its last digits."""
    ours, theirs = ours.double().flatten(), theirs.double().flatten()
    return float(f"{ours @ theirs / (ours @ ours):.6g}")
