"""LoRA over paged weights: a shrink computes A x, and an expand adds B of that.

A program takes a tile of tokens that share an adapter, and works at that module's true rank.
The tile count is read from the device, so one CUDA graph serves any mix of adapters.
"""

from functools import partial

from torch import Tensor

from octavo_kernels.elementwise.activation import activate
from octavo_kernels.elementwise.activation_kinds import GEGLU, SWIGLU, Activation
from octavo_kernels.lora import hopper, portable
from octavo_kernels.lora.tiles import AddLora, RoutedLoraBatch
from octavo_kernels.runtime.hardware import MAX_MATVEC_TOKENS
from octavo_kernels.runtime.tensors import LoraBatch, LoraLayer


def _is_worth_fusing(
    batch: LoraBatch, layer: LoraLayer, activation: Activation, num_rows: int
) -> bool:
    """A step of a token or two is faster with the gates and the ups in programs of their own."""
    has_gate_and_up = activation in (SWIGLU, GEGLU) and layer.widths == layer.widths[:1] * 2
    is_routed = isinstance(batch, RoutedLoraBatch)
    return has_gate_and_up and not is_routed and num_rows > MAX_MATVEC_TOKENS


def _add_lora(
    batch: LoraBatch,
    layer: LoraLayer,
    x: Tensor,
    y: Tensor,
    is_x_ready: bool = False,
    activation: Activation | None = None,
) -> Tensor:
    kind, out = "", None
    if activation and _is_worth_fusing(batch, layer, activation, len(y)):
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
