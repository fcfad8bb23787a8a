"""The wiring that Llama, Gemma and DeepSeek share: an RMS norm before attention and the MLP."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.linear import Linear
from gpu_worker.layers.mlp import GatedMlp, Mlp
from gpu_worker.layers.norm import Norm, RmsNorm
from gpu_worker.models.base import Model
from octavo_kernels.gemm.quantized_weight import Tokens


class Attention(Protocol):
    def linears(self) -> list[Linear]: ...

    def __call__(self, x: Tensor, step: ForwardStep) -> Tensor:
        """Take the normed hidden states, and return the output projection's input."""


@runtime_checkable
class CachingAttention(Attention, Protocol):
    def write_kv(self, x: Tensor, step: ForwardStep) -> None:
        """Write the tokens' KV without attending, for tokens whose outputs nobody needs."""


class ProjectedAttention(NamedTuple):
    qkv: Linear
    attention: SelfAttention

    def linears(self) -> list[Linear]:
        return [self.qkv]

    def write_kv(self, x: Tensor, step: ForwardStep) -> None:
        self.attention.write_kv(self.qkv(x, step.adapt_tokens), step)

    def __call__(self, x: Tokens, step: ForwardStep) -> Tensor:
        return self.attention(self.qkv(x, step.adapt_tokens), step)


class Layer(NamedTuple):
    attention_norm: RmsNorm
    attention: Attention
    output: Linear
    mlp_norm: RmsNorm
    mlp: Mlp
    output_norms: Sequence[RmsNorm] = ()  # after attention and after the MLP, or none

    def attend(
        self, x: Tensor, residual: Tensor | None, step: ForwardStep
    ) -> tuple[Tensor, Tensor]:
        """Add x to the residual. Return the output projection's input, and the residual."""
        norm, attention, adapt = self.attention_norm, self.attention, step.adapt_tokens
        if isinstance(attention, ProjectedAttention):
            tokens, residual = norm.add_for(attention.qkv, x, residual, adapt)
            return attention(tokens, step), residual
        x, residual = norm.add(x, residual, adapt)
        return attention(x, step), residual

    def feed_forward(
        self, x: Tensor, residual: Tensor, step: ForwardStep, by_row: bool
    ) -> tuple[Tensor, Tensor]:
        """Add x to the residual. Return the MLP's output, and the residual."""
        adapt = step.adapt_rows if by_row else step.adapt_tokens
        if isinstance(self.mlp, GatedMlp):
            tokens, residual = self.mlp_norm.add_for(self.mlp.gate_up, x, residual, adapt)
            return self.mlp(tokens, step, by_row), residual
        x, residual = self.mlp_norm.add(x, residual, adapt)
        return self.mlp(x, step, by_row), residual


class Decoder(Model):
    """A subclass loads the attributes below, the embedding and the head."""

    _layers: list[Layer]
    _norm: RmsNorm  # only on the last stage

    def linears(self) -> list[Linear]:
        return [
            part
            for it in self._layers
            for part in (*it.attention.linears(), it.output, *it.mlp.linears())
        ]

    def norms(self) -> list[Norm]:
        own = (
            part
            for it in self._layers
            for part in (it.attention_norm, it.mlp_norm, *it.output_norms)
        )
        return [*own, self._norm] if self.shard.is_last else [*own]

    def forward(self, step: ForwardStep) -> Tensor:
        last_tokens = step.inputs.last_tokens
        final_layer = self._layers[-1] if self.shard.is_last else None
        adapt = step.adapt_tokens
        x = step.embed(self.embedding) if step.stage_input is None else step.stage_input
        residual = None
        for index, layer in enumerate(self._layers):
            x, residual = layer.attend(x, residual, step)
            if step.taps and index in step.taps:
                step.taps[index].copy_(residual)
            if layer is final_layer:
                # The other tokens' KV is written, and nobody needs their logits.
                x, residual = x.index_select(0, last_tokens), residual.index_select(0, last_tokens)
                adapt = step.adapt_rows
            x = layer.output(x, adapt)
            if layer.output_norms:
                x = layer.output_norms[0].add(x, None, adapt)[0]
            x, residual = layer.feed_forward(x, residual, step, layer is final_layer)
            if layer.output_norms:
                x = layer.output_norms[1].add(x, None, adapt)[0]
            if index < len(step.deepstack):
                x += step.deepstack[index].over(0.0)
        if final_layer is None:
            return x if residual is None else x.add_(residual)
        return self._norm.add(x, residual, adapt)[0]
