"""Declares the state of a model's linear attention layers, and binds it to a step."""

import torch

from gpu_worker.layers.attention import ForwardStep
from gpu_worker.models.base import StateShape
from octavo_kernels.recurrent import plan_linear_attention
from octavo_kernels.recurrent.linear_tensors import LinearBatch, LinearShape, LinearState


def linear_states(shape: LinearShape, num_layers: int) -> tuple[StateShape, ...]:
    """List what a slot keeps: each tensor of `LinearState`, and its count of folded tokens."""
    layers = (StateShape((num_layers, *sizes), is_wide) for sizes, is_wide in shape.state_sizes)
    # The count is an int32 in a float32's place. Its padding keeps a snapshot's size aligned.
    return (*layers, StateShape((1, 4), True))


def bind_linear_states(step: ForwardStep) -> tuple[LinearBatch, list[LinearState]]:
    """Plan the step, and return each layer's state. A forward pass calls this first, and once."""
    *pools, counts = step.states
    attention = step.caches[0].batch
    assert attention.branches
    batch = plan_linear_attention(
        counts.view(torch.int32)[:, 0, 0],
        step.rows,
        attention.branches.nodes,
        step.inputs.context_lens,
        len(attention.tiles.prefill) > 0,
    )
    return batch, [LinearState(*own) for own in zip(*(it.unbind(1) for it in pools), strict=True)]
