"""LoRA over paged weights: a shrink computes A x, and an expand adds B of that.

A program takes a tile of tokens that share an adapter, and works at that module's true rank.
The tile count is read from the device, so one CUDA graph serves any mix of adapters.
"""

from functools import partial

from torch import Tensor

from octavo_kernels.elementwise.activation import activate
from octavo_kernels.elementwise.activation_kinds import GEGLU, SWIGLU, Activation
from octavo_kernels.lora import hopper, portable
from octavo_kernels.lora.tiles import RoutedLoraBatch
from octavo_kernels.runtime.tensors import AddLora, LoraBatch, LoraLayer


def _add_lora(
    batch: LoraBatch,
    layer: LoraLayer,
    x: Tensor,
    y: Tensor,
    is_x_ready: bool = False,
    activation: Activation | None = None,
) -> Tensor:
    kind, out = "", None
    has_gate_and_up = layer.widths == (y.shape[1] // 2,) * 2
    if activation in (SWIGLU, GEGLU) and has_gate_and_up and not isinstance(batch, RoutedLoraBatch):
        # The expand applies the activation, so that y is not written and read once more.
        kind, out = activation.kind, y.new_empty(len(y), layer.widths[0])
    if hopper.serves(batch, layer, x):
        hopper.add_lora(batch, layer, x, y, is_x_ready, kind, out)
    else:
        portable.add_lora(batch, layer, x, y, kind, out)
    if out is not None:
        return out
    return activate(y, activation) if activation else y


def bind_lora(batch: LoraBatch) -> AddLora:
    return partial(_add_lora, batch)
