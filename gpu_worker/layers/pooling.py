"""From a model's last hidden states to an embedding, or to a classification head's logits."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.device.transfer import upload
from gpu_worker.layers.activations import ACTIVATIONS
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.loading.pooling_plan import TANH, Dense, HeadLayer, HeadLayout, PoolingPlan
from gpu_worker.loading.weights import Checkpoint, Weights
from octavo_api.v1.worker_pb2 import AdapterModule

_HEAD_ACTIVATIONS = ACTIVATIONS | {"tanh": torch.tanh}


class LayerWeights(NamedTuple):
    """The float32 tensors of one layer of a head. An adapter may give any of them."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    # With these, the weight gains scale * b @ a.
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0


HeadWeights = Mapping[str, LayerWeights]


class Pooler:
    """Holds the small layers that follow the pooling. Every rank has them whole, in float32."""

    def __init__(
        self, plan: PoolingPlan, head: HeadLayout, hidden_size: int, weights: Weights
    ) -> None:
        self.plan, self.head = plan, head
        self._hidden_size = hidden_size
        self._stages = [
            _load_dense(it, weights.device) if it else F.normalize for it in plan.stages
        ]
        self._own: dict[str, LayerWeights] = {}
        for layer in head.layers:
            is_last = layer is head.layers[-1]
            # An adapter's head may build on a layer that was trained with the model, such as
            # BERT's pooler.
            if plan.has_head or (not is_last and weights.has_module(layer.name)):
                width = len(plan.config.labels) if is_last else hidden_size
                self._own[layer.name] = _load_layer(weights, layer, width, hidden_size)

    def describe_head(self) -> list[AdapterModule]:
        """Lists the layers that an adapter's head may have. Any width will do for the last."""
        return [
            AdapterModule(
                name=layer.name,
                num_inputs=self._hidden_size,
                num_outputs=0 if layer is self.head.layers[-1] else self._hidden_size,
                is_norm=bool(layer.norm_eps),
                has_bias=layer.has_bias,
                is_absent=layer.name not in self._own,
            )
            for layer in self.head.layers
        ]

    def embed(self, pool: Callable[[str], Tensor]) -> Tensor:
        """Returns [inputs, embedding size]. `pool` gives each input's vector for a mode."""
        x = torch.cat([pool(mode) for mode in self.plan.modes], dim=1)
        for stage in self._stages:
            x = stage(x)
        return x[:, : self.plan.config.embedding_size]

    def classify(
        self,
        pooled: Tensor,
        adapter_slots: Mapping[int, int],
        head_of: Callable[[int], HeadWeights] | None,
    ) -> list[tuple[list[int], Tensor]]:
        """Applies each input's own head to its row of `pooled`.

        `adapter_slots` has the adapter of each row that is wanted, and `head_of` an adapter's
        head. The result has the rows and the logits for each adapter, as their labels may differ.
        """
        rows: NDArray[np.int64] = np.array([*adapter_slots], np.int64)
        slots = np.array([*adapter_slots.values()])
        results = []
        for slot in np.unique(slots).tolist():
            own = rows[slots == slot]
            x = pooled.index_select(0, upload(own, pooled.device))
            results.append((own.tolist(), self._logits(x, head_of(slot) if head_of else {})))
        return results

    def _logits(self, x: Tensor, adapted: HeadWeights) -> Tensor:
        for layer in self.head.layers:
            base, own = (it.get(layer.name, LayerWeights()) for it in (self._own, adapted))
            weight = base.weight if own.weight is None else own.weight
            bias = base.bias if own.bias is None else own.bias
            assert weight is not None
            if layer.norm_eps:
                x = F.layer_norm(x, weight.shape, weight, bias, layer.norm_eps)
            elif own.a is None or own.b is None:
                x = F.linear(x, weight, bias)
            else:
                x = F.linear(x, weight, bias) + own.scale * F.linear(F.linear(x, own.a), own.b)
            if layer.activation:
                x = _HEAD_ACTIVATIONS[layer.activation](x)
        return x


def _load_layer(weights: Weights, layer: HeadLayer, width: int, hidden_size: int) -> LayerWeights:
    shape = (width,) if layer.norm_eps else (width, hidden_size)
    bias = weights.read_float32(f"{layer.name}.bias", width) if layer.has_bias else None
    return LayerWeights(weights.read_float32(f"{layer.name}.weight", *shape), bias)


def _load_dense(dense: Dense, device: torch.device) -> Callable[[Tensor], Tensor]:
    weights = Checkpoint([dense.path], device, torch.float32)
    weight = weights.read("linear.weight", *dense.shape)
    bias = weights.read("linear.bias", dense.shape[0]) if dense.has_bias else None
    if dense.activation == TANH:
        return lambda x: F.linear(x, weight, bias).tanh()
    return lambda x: F.linear(x, weight, bias)


def pool_rows(hidden: Tensor, step: ForwardStep, mode: str) -> Tensor:
    """Returns a float32 vector for each row of a step whose rows are whole inputs."""
    starts, counts = step.rows.query_starts, step.inputs.context_lens[:, None]
    if mode in ("cls", "lasttoken"):
        places = starts[:-1] if mode == "cls" else step.inputs.last_tokens
        return hidden.index_select(0, places).float()
    hidden = _weighted(mode, hidden.float(), step.inputs.positions)
    # The check would make the host wait.
    pooled = torch.segment_reduce(
        hidden, "max" if mode == "max" else "sum", offsets=starts, unsafe=True
    )
    return finish_pooling(mode, pooled, counts)


def pool_chunk(mode: str, total: Tensor | None, hidden: Tensor, start: int) -> Tensor:
    """Adds a chunk of one input, which begins at position `start`, to its running total."""
    if mode in ("cls", "lasttoken"):
        if mode == "cls" and total is not None:
            return total
        return hidden[0 if mode == "cls" else -1].to(torch.float32, copy=True)
    positions = torch.arange(start, start + len(hidden), device=hidden.device)
    hidden = _weighted(mode, hidden.float(), positions)
    own, join = (hidden.amax(0), torch.maximum) if mode == "max" else (hidden.sum(0), torch.add)
    return own if total is None else join(total, own)


def finish_pooling(mode: str, totals: Tensor, counts: Tensor | int) -> Tensor:
    """Turns the totals of inputs of so many tokens into their pooled vectors."""
    if mode == "weightedmean":
        return totals / (counts * (counts + 1) / 2)
    if mode == "mean_sqrt_len_tokens":
        root: Tensor | float = counts**0.5
        return totals / root
    return totals / counts if mode == "mean" else totals


def _weighted(mode: str, hidden: Tensor, positions: Tensor) -> Tensor:
    return hidden * (positions[:, None] + 1) if mode == "weightedmean" else hidden
