"""The activations of MLPs that have no gate."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from gpu_worker.loading.config import Config

Activation = Callable[[Tensor], Tensor]

_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
ACTIVATIONS: dict[str, Activation] = {
    "gelu": F.gelu,
    **dict.fromkeys(_TANH_GELUS, partial(F.gelu, approximate="tanh")),
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}


def read_activation(config: Config, key: str, default: str) -> Activation:
    return ACTIVATIONS[config.require(key, default, *(it for it in ACTIVATIONS if it != default))]
