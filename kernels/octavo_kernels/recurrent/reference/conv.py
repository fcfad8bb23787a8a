import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.recurrent.tensors import RecurrentBatch


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    batch: RecurrentBatch,
    has_silu: bool,
) -> Tensor:
    """Convolves each channel of x [tokens, channels] over its row. Tokens may lie apart.

    `weight` is [taps, channels], and its last tap is for the token itself. `states` is
    [slots, taps - 1, channels], and keeps the inputs before each row's next token.
    """
    out = x.new_zeros(x.shape, dtype=torch.float32)
    for tokens, state in batch.with_states(states):
        inputs, own = torch.cat((state, x[tokens])), out[tokens]
        state.copy_(inputs[len(own) :])
        for first, tap in enumerate(weight):
            own.addcmul_(inputs[first : first + len(own)], tap)
    if bias is not None:
        out += bias
    return (F.silu(out) if has_silu else out).to(x.dtype)
