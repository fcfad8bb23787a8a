"""The tensors of linear attention, which covers the gated delta net and Mamba-2.

Each value head has a state S, [key dim, value dim]. A token decays it by a scalar and adds the
outer product of a key and an update, and the token's output is its query times S.

Writing S for each decoded token would double a decode's memory traffic, and a rejected draft could
not be undone. So a decode only appends its key, update and decay to a short *replay log*. The log
is *folded* into S when it is full, and before a prefill. The log and the convolution's inputs are
rings that are indexed by position. Whatever lies past a sequence's length in them is ignored, so
rejecting a draft takes no work.

S is float32. In a bfloat16 model each head's is stored *split*: first S rounded to bfloat16, and
then the 16 bits that make each value exact again. A decode reads only the first half, which is the
precision at which a prefill multiplies S too. A fold reads both, so no rounding builds up.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from octavo_kernels.recurrent.tensors import RecurrentBatch

L2_NORM_EPS = 1e-6
CHUNK_TOKENS = 64
LOG_TOKENS = 16
# The longest chain of drafts that can follow a sequence's known tokens in one step.
MAX_DRAFTS = 7
# Several heads read one log of keys. A step's new keys must not replace any that are being read.
KEY_LOG_TOKENS = LOG_TOKENS + 1 + MAX_DRAFTS


@dataclass(frozen=True)
class LinearShape:
    """The sizes of one layer on one rank. Each key head serves consecutive value heads.

    In Mamba-2's terms these are the groups, the heads, the state size and the head dim.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    num_taps: int

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def conv_width(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def state_sizes(self) -> tuple[tuple[tuple[int, ...], bool], ...]:
        """For each tensor of `LinearState`, one slot's shape and whether it is float32."""
        heads = self.num_value_heads
        return (
            ((self.num_taps + MAX_DRAFTS, self.conv_width), False),
            ((heads, self.key_dim, self.value_dim), True),
            ((self.num_key_heads, KEY_LOG_TOKENS, self.key_dim), False),
            ((heads, LOG_TOKENS, self.value_dim), False),
            ((heads, LOG_TOKENS), True),
        )


class LinearInputs(NamedTuple):
    """The columns of a layer's input projection."""

    x: Tensor  # what the convolution reads
    gate: Tensor
    time_steps: Tensor
    betas: Tensor  # Mamba-2 ignores these


class LinearState(NamedTuple):
    """One layer's state. Each tensor is [slots, ...], and is contiguous within a slot."""

    conv: Tensor  # the convolution's newest inputs
    folded: Tensor  # S after the tokens that have been folded, or junk if there are none
    keys: Tensor
    updates: Tensor
    log_decays: Tensor  # the logarithm of all the decay from the last fold through each token


@dataclass(frozen=True)
class LinearWeights:
    """A layer's weights, other than its two projections."""

    shape: LinearShape
    conv: Tensor  # [taps, conv width] in the model's dtype; the last tap is for the token itself
    conv_bias: Tensor | None  # [conv width] in the model's dtype
    a: Tensor  # [value heads] float32: -exp(A_log)
    time_step_bias: Tensor  # [value heads] float32
    norm: Tensor  # [value dim] for the gated delta net, and [value width] for Mamba-2
    norm_eps: float
    # Only Mamba-2 has these.
    d: Tensor | None = None  # [value heads] float32
    time_step_limit: tuple[float, float] = (0.0, float("inf"))

    @property
    def is_delta(self) -> bool:
        return self.d is None

    @property
    def head_sizes(self) -> tuple[int, ...]:
        """Describes the heads in one value that a kernel can take as a compile-time constant."""
        it = self.shape
        return it.num_key_heads, it.num_value_heads, it.key_dim, it.value_dim, int(self.is_delta)


@dataclass(frozen=True)
class Prefills:
    """The rows of a step that have several known tokens."""

    batch: RecurrentBatch  # in the step's order; the rows after `num_long_rows` are undefined
    num_logged: Tensor  # [rows] earlier tokens that are in the log
    num_chunks: Tensor  # []
    chunks: Tensor  # [most chunks, 2] first token, number of tokens


@dataclass(frozen=True)
class LinearBatch:
    """A step's work, which `plan_linear_attention` lists once for all layers."""

    # [rows, ROW_WORDS] slot, first token, tokens, earlier tokens. A row here has a sequence's
    # drafts, after its known token if it has just one. It may have no tokens.
    decodes: Tensor
    num_logged: Tensor  # [rows] earlier tokens that are in the log
    prefills: Prefills | None
