"""Linear attention, whose state has a fixed size: the gated delta net and Mamba-2."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import Linear, cut_heads, cut_sections
from gpu_worker.loading.weights import Weights
from octavo_kernels.recurrent import gated_delta_net, mamba2, plan_linear_attention
from octavo_kernels.recurrent.linear_tensors import (
    LinearBatch,
    LinearShape,
    LinearState,
    LinearWeights,
)


@dataclass(frozen=True, kw_only=True)
class LinearStep(ForwardStep):
    """A step whose linear attention has been planned, once for all layers."""

    linear_batch: LinearBatch
    linear_states: list[LinearState]  # by layer

    @staticmethod
    def of(step: ForwardStep) -> "LinearStep":
        """A forward pass calls this before it launches anything else."""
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
        layers = zip(*(pool.unbind(1) for pool in pools), strict=True)
        states = [LinearState(*own) for own in layers]
        return LinearStep(**vars(step), linear_batch=batch, linear_states=states)


def share_heads(shape: LinearShape, shard: Shard) -> LinearShape:
    """Return one rank's part of a layer. A key head stays with its value heads."""
    return replace(
        shape,
        num_key_heads=shape.num_key_heads // shard.tp,
        num_value_heads=shape.num_value_heads // shard.tp,
    )


@dataclass(frozen=True)
class GatedDeltaNet:
    """Runs a gated delta net up to its output projection."""

    layer: int  # among the linear attention layers
    input: Linear  # gives the queries, keys and values, the gate, the betas and the time steps
    weights: LinearWeights

    @staticmethod
    def conv_sections(shape: LinearShape) -> tuple[int, ...]:
        return shape.key_width, shape.key_width, shape.value_width

    @staticmethod
    def load(
        weights: Weights,
        prefix: str,
        layer: int,
        hidden: int,
        shape: LinearShape,
        shard: Shard,
        *,
        eps: float,
        is_interleaved: bool,
    ) -> "GatedDeltaNet":
        """If `is_interleaved`, two modules hold all of one key head's rows, then the next one's."""
        sections, num_heads = GatedDeltaNet.conv_sections(shape), shape.num_key_heads
        widths = (*sections, shape.value_width, shape.num_value_heads, shape.num_value_heads)
        if is_interleaved:
            per_head = [width // num_heads for width in widths]
            cuts = {
                "qkvz": cut_heads(shard, hidden, num_heads, per_head[:4]),
                "ba": cut_heads(shard, hidden, num_heads, per_head[4:]),
            }
        else:
            modules = {"qkv": sections, "z": widths[3:4], "b": widths[4:5], "a": widths[5:]}
            cuts = {name: cut_sections(shard, hidden, own) for name, own in modules.items()}
        named = {f"{prefix}in_proj_{name}": cut for name, cut in cuts.items()}
        projection = Linear.load_cuts(weights, named, has_bias=False)
        norm = weights.read(f"{prefix}norm.weight", shape.value_dim)
        own = _read_weights(weights, prefix, shape, shard, sections, norm, eps, has_conv_bias=False)
        return GatedDeltaNet(layer, projection, own)

    def linears(self) -> list[Linear]:
        return [self.input]

    def __call__(self, x: Tensor, step: ForwardStep) -> Tensor:
        assert isinstance(step, LinearStep)
        shape, state = self.weights.shape, step.linear_states[self.layer]
        widths = [shape.conv_width, shape.value_width, shape.num_value_heads, shape.num_value_heads]
        qkv, gate, betas, time_steps = self.input(x, step.adapt_tokens).split_with_sizes(widths, 1)
        return gated_delta_net(qkv, gate, betas, time_steps, self.weights, state, step.linear_batch)


@dataclass(frozen=True)
class Mamba2:
    """Runs a Mamba-2 mixer up to its output projection."""

    layer: int  # among the linear attention layers
    input: Linear  # gives the gate, then x, B and C, then the time steps
    weights: LinearWeights

    @staticmethod
    def conv_sections(shape: LinearShape) -> tuple[int, ...]:
        return shape.value_width, shape.key_width, shape.key_width

    @staticmethod
    def load(
        weights: Weights,
        prefix: str,
        layer: int,
        hidden: int,
        shape: LinearShape,
        shard: Shard,
        *,
        eps: float,
        has_bias: bool,
        has_conv_bias: bool,
        time_step_limit: tuple[float, float],
    ) -> "Mamba2":
        sections, width = Mamba2.conv_sections(shape), shape.value_width
        cut = cut_sections(shard, hidden, (width, *sections, shape.num_value_heads))
        projection = Linear.load_cuts(weights, {f"{prefix}in_proj": cut}, has_bias=has_bias)
        norm = shard.take(weights.read(f"{prefix}norm.weight", width))
        own = _read_weights(weights, prefix, shape, shard, sections, norm, eps, has_conv_bias)
        d = shard.take(weights.read_float32(f"{prefix}D", shape.num_value_heads))
        return Mamba2(layer, projection, replace(own, d=d, time_step_limit=time_step_limit))

    def linears(self) -> list[Linear]:
        return [self.input]

    def __call__(self, x: Tensor, step: ForwardStep) -> Tensor:
        assert isinstance(step, LinearStep)
        shape, state = self.weights.shape, step.linear_states[self.layer]
        widths = [shape.value_width, shape.conv_width, shape.num_value_heads]
        gate, xbc, time_steps = self.input(x, step.adapt_tokens).split_with_sizes(widths, 1)
        return mamba2(xbc, gate, time_steps, self.weights, state, step.linear_batch)


def _read_weights(
    weights: Weights,
    prefix: str,
    shape: LinearShape,
    shard: Shard,
    conv_sections: Sequence[int],
    norm: Tensor,
    eps: float,
    has_conv_bias: bool,
) -> LinearWeights:
    """Read the rank's part of the convolution and of the decay, which both kinds store alike."""
    channels, heads = shape.conv_width, shape.num_value_heads
    conv = weights.read(f"{prefix}conv1d.weight", channels, 1, shape.num_taps)[:, 0]
    bias = weights.read(f"{prefix}conv1d.bias", channels) if has_conv_bias else None
    return LinearWeights(
        share_heads(shape, shard),
        conv=shard.take(conv, conv_sections).T.contiguous(),
        conv_bias=None if bias is None else shard.take(bias, conv_sections),
        a=-shard.take(weights.read_float32(f"{prefix}A_log", heads)).exp(),
        time_step_bias=shard.take(weights.read_float32(f"{prefix}dt_bias", heads)),
        norm=norm,
        norm_eps=eps,
    )
