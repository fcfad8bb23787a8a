import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.recurrent.tensors import LruWeights, RecurrentBatch


def rg_lru(
    x: Tensor,
    gate: Tensor,
    logits: Tensor,
    weights: LruWeights,
    states: Tensor,
    batch: RecurrentBatch,
) -> Tensor:
    """Griffin's real-gated linear recurrence. For each token, with a = 0 at a sequence's first:

        i, r = sigmoid(logits + their biases)
        a = exp(r log_decay)
        state = a state + sqrt(1 - a a) i x
        output = state gelu(gate)

    The first two are [tokens, channels], and the tokens of `gate` may lie apart. `logits` is
    [tokens, 2 * channels], with each channel's i and r side by side. `states` is float32
    [slots, channels].
    """
    i, r = (logits.unflatten(1, (-1, 2)).float() + weights.biases).sigmoid_().unbind(2)
    decays = (r * weights.log_decay).exp_()
    _, starts, counts, num_earlier = batch.rows.unbind(1)
    decays[starts[(counts > 0) & (num_earlier == 0)]] = 0
    history: Tensor = torch.sqrt(1 - decays.square()) * i * x
    for tokens, state in batch.with_states(states):
        last = state
        for decay, drive in zip(decays[tokens], history[tokens], strict=True):
            last = drive.addcmul_(decay, last)
        state.copy_(last)
    return history.mul_(F.gelu(gate.float(), approximate="tanh")).to(x.dtype)
