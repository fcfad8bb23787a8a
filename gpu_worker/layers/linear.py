"""The one linear layer. Every matmul with a weight goes through it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.adaptable import Adapt, Adaptable, Cut
from gpu_worker.layers.embedding import read_vocabulary
from gpu_worker.loading.matrix import Matrix
from gpu_worker.loading.weights import ALL, HEAD, MatrixPart, MatrixSource, Weights
from octavo_api.runtime.process import StartupError
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.gemm import quantized_gated_linear, quantized_linear
from octavo_kernels.gemm.quantized_weight import QuantizedWeight, Tokens

# This is the logit of an id that a vocabulary lacks. Every dtype holds it exactly, so an adapter
# that has the id can cancel it.
ABSENT_LOGIT = -16384.0


class ColumnParallel(NamedTuple):
    """Column parallelism: each rank takes the whole input, and computes some of the outputs."""

    shard: Shard
    unit: int = 1  # outputs that stay together, such as a head's
    num_sections: int = 1  # equal runs of a module's outputs, each shared out like a module

    def cut(self, num_inputs: int, num_outputs: int) -> Cut:
        size = num_outputs // self.num_sections
        own = self.shard.share(size // self.unit)
        start, stop = own.start * self.unit, own.stop * self.unit
        rows = (slice(first + start, first + stop) for first in range(0, num_outputs, size))
        return Cut(num_inputs, num_outputs, rows=tuple(rows))


class RowParallel(NamedTuple):
    """Row parallelism: each rank takes the inputs that it computed, and an all-reduce follows."""

    shard: Shard

    def cut(self, num_inputs: int, num_outputs: int) -> Cut:
        own = self.shard.share(num_inputs)
        return Cut(num_inputs, num_outputs, slice(own.start, own.stop))


def cut_sections(shard: Shard, num_inputs: int, widths: Sequence[int]) -> Cut:
    """Column parallelism for a module whose outputs are sections of different widths."""
    return Cut(num_inputs, sum(widths), rows=shard.runs(widths) if shard.tp > 1 else (ALL,))


def cut_heads(
    shard: Shard, num_inputs: int, num_heads: int, widths: Sequence[int], order: Sequence[int] = ()
) -> Cut:
    """Column parallelism for a module that stores each head's sections together.

    The rank holds one section of all its heads, and then the next, in `order` if that is given.
    """
    size, heads = sum(widths), shard.share(num_heads)
    spans = [(sum(widths[:it]), widths[it]) for it in order or range(len(widths))]
    firsts = ((head * size + start, width) for start, width in spans for head in heads)
    return Cut(num_inputs, num_heads * size, rows=tuple(slice(it, it + n) for it, n in firsts))


_UNSPLIT = ColumnParallel(WHOLE)


class Linear(Adaptable):
    def __init__(
        self, stored: Matrix, cuts: dict[str, Cut], bias: Tensor | None = None, shard: Shard = WHOLE
    ) -> None:
        super().__init__(cuts, bias)
        self.stored = stored
        self._shard = shard

    @staticmethod
    def load(
        weights: Weights,
        prefix: str,
        num_inputs: int,
        parts: Mapping[str, int],
        split: ColumnParallel | RowParallel = _UNSPLIT,
        *,
        has_bias: bool,
        is_transposed: bool = False,
        is_sensitive: bool = False,
    ) -> "Linear":
        """Fuses the modules under `prefix` that `parts` names, with their whole output widths."""
        shard = split.shard
        make_cut = split.cut if shard.is_split else Cut
        cuts = {prefix + part: make_cut(num_inputs, width) for part, width in parts.items()}
        return Linear.load_cuts(
            weights,
            cuts,
            shard,
            has_bias=has_bias,
            is_transposed=is_transposed,
            is_sensitive=is_sensitive,
        )

    @staticmethod
    def load_cuts(
        weights: Weights,
        cuts: dict[str, Cut],
        shard: Shard = WHOLE,
        *,
        has_bias: bool,
        is_transposed: bool = False,
        is_sensitive: bool = False,
    ) -> "Linear":
        """Fuses these parts of the named modules. Only row parallelism needs the shard."""
        own = tuple(
            MatrixPart(name, cut.num_outputs, rows)
            for name, cut in cuts.items()
            for rows in cut.rows
        )
        num_inputs, _, columns, _ = cuts[own[0].module]
        source = MatrixSource(own, num_inputs, columns, is_transposed, is_sensitive=is_sensitive)
        stored = weights.read_matrix(source)
        bias = None
        if has_bias:
            bias = torch.cat(
                [weights.read(f"{it.module}.bias", it.num_outputs, index=(it.rows,)) for it in own]
            )
        if columns == ALL:
            return Linear(stored, cuts, bias)
        # Only one rank adds the bias, so that the all-reduce counts it once.
        return _RowParallelLinear(stored, cuts, None if shard.tp_rank else bias, shard)

    @staticmethod
    def load_head(
        weights: Weights,
        shape: tuple[int, int],
        shard: Shard,
        tied: Tensor | str | None,
        num_spare: int = 0,
    ) -> "Linear":
        """Loads the head. `tied` is the tied embedding, or its name if another stage holds that.

        As in transformers, a stored head that differs from the embedding unties them.
        """
        rows = shard.vocabulary(shape[0]) if shard.tp > 1 else ALL
        cuts = {HEAD: Cut(shape[1], shape[0], rows=(rows,))}
        kind = _VocabParallelHead if shard.is_split else Linear
        if weights.has_quantized_head:
            if num_spare:
                raise StartupError("--adapter-extra-vocab-size needs a head that is not quantised")
            source = MatrixSource((MatrixPart(HEAD, shape[0], rows),), shape[1], is_sensitive=True)
            return kind(weights.read_matrix(source), cuts, None, shard)
        head = f"{HEAD}.weight" if tied is None or weights.has(f"{HEAD}.weight") else tied
        if isinstance(head, str):
            head = read_vocabulary(weights, head, shape, rows, num_spare)
            if isinstance(tied, Tensor) and torch.equal(head, tied):
                head = tied
        bias = None
        if num_spare:
            bias = head.new_zeros(shape[0])
            bias[-num_spare:] = ABSENT_LOGIT
            bias = bias[rows].clone()
        return kind(weights.store_head(head), cuts, bias, shard)

    def matrix(self) -> Tensor:
        return self.stored.dense()

    def matrix_chunks(self, rows: range, size: int) -> Iterator[Tensor]:
        # Dequantising a large matrix all at once would take a gigabyte that nothing has reserved.
        own = self.stored.select(rows)
        for first in range(0, len(rows), size):
            yield own.select(range(first, min(first + size, len(rows)))).dense()

    def rounds_for(self, num_tokens: int, adapt: Adapt) -> QuantizedWeight | None:
        """Returns the weight for which the kernel before this layer may quantise its input.

        Adapters see unquantised inputs, and on a GPU so does the matmul of a single token.
        """
        return None if adapt or num_tokens <= 1 else self.stored.rounds_for()

    def __call__(self, x: Tokens, adapt: Adapt, out: Tensor | None = None) -> Tensor:
        if not isinstance(x, Tensor):
            return quantized_linear(x, x.weight, self.bias, out)
        if adapt:
            return adapt(self, x, *self.stored.matmul_before_lora(x, self.bias, out))
        return self.stored.matmul(x, self.bias, out)

    def gated(self, x: Tokens, adapt: Adapt, activation: Activation, down: "Linear") -> Tokens:
        """Returns the input of `down`: the activation of this layer's gates and ups."""
        if adapt:
            # An adapter comes between the matmul and the activation.
            assert isinstance(x, Tensor)
            return adapt(self, x, *self.stored.matmul_before_lora(x, self.bias, None), activation)
        after = down.rounds_for(len(x), adapt)
        if isinstance(x, Tensor):
            return self.stored.gated_matmul(x, self.bias, activation, after)
        return quantized_gated_linear(x, x.weight, self.bias, activation, after)


class _RowParallelLinear(Linear):
    """Sums the ranks' results. An adapter is linear too, so its part joins the same all-reduce."""

    def __call__(self, x: Tokens, adapt: Adapt, out: Tensor | None = None) -> Tensor:
        return self._shard.all_reduce(super().__call__(x, adapt, out))


class _VocabParallelHead(Linear):
    def __call__(self, x: Tokens, adapt: Adapt, out: Tensor | None = None) -> Tensor:
        own, vocab_size = super().__call__(x, adapt), self.cuts[HEAD].num_outputs
        if num_missing := -(-vocab_size // self._shard.tp) - own.shape[1]:
            own = F.pad(own, (0, num_missing))
        logits = self._shard.all_gather(own)[:, :vocab_size]
        return logits.contiguous() if out is None else out.copy_(logits)
