import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.recurrent.tensors import RecurrentBatch, ScanWeights

# The states of this many tokens are held in memory at once.
_CHUNK_TOKENS = 16


def selective_scan(
    x: Tensor,
    gate: Tensor,
    time_steps: Tensor,
    b_c: Tensor,
    weights: ScanWeights,
    states: Tensor,
    batch: RecurrentBatch,
) -> Tensor:
    """Mamba's recurrence. With dt = softplus(time step + its bias), for each token:

        state = exp(dt A) state + dt B x
        output = (C . state + D x) silu(gate)

    The first three are [tokens, channels], and `b_c` is [tokens, 2 * state size]. The tokens of
    `gate` and `b_c` may lie apart. `states` is float32 [slots, state size, channels].
    """
    dt = F.softplus(time_steps.float() + weights.time_step_bias)
    inputs, out = dt * x, x.float() * weights.d
    b, c = b_c.float().chunk(2, dim=1)
    for tokens, state in batch.with_states(states):
        for first in range(tokens.start, tokens.stop, _CHUNK_TOKENS):
            chunk = slice(first, min(first + _CHUNK_TOKENS, tokens.stop))
            decays = (dt[chunk, None] * weights.a).exp_()
            history, last = b[chunk, :, None] * inputs[chunk, None], state
            for decay, drive in zip(decays, history, strict=True):
                last = drive.addcmul_(decay, last)
            state.copy_(last)
            out[chunk] += torch.bmm(c[chunk, None], history)[:, 0]
    return out.mul_(F.silu(gate.float())).to(x.dtype)
