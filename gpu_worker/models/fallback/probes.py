"""Finds out what a part of transformers' module computes, by trying it on random inputs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpu_worker.layers.experts import ExpertSizes
from gpu_worker.models.fallback.graph import TRACED_DTYPE, UnsupportedError
from gpu_worker.models.fallback.operations import MixExperts, Normalize
from octavo_kernels.elementwise import activate
from octavo_kernels.elementwise.activation_kinds import GEGLU, RELU2, SWIGLU, Activation

# A probe has a token of each of these sizes, so that an epsilon or a clamp shows.
_MAGNITUDES = (1.0, 1e-4, 1e-2, 0.3, 3.0, 30.0, 3e3)
NUM_PROBES = len(_MAGNITUDES)
_TOLERANCE = 2e-5
_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")


def random_rows(width: int, seed: int = 0) -> Tensor:
    rows = torch.randn(NUM_PROBES, width, generator=torch.Generator().manual_seed(seed))
    return rows * torch.tensor(_MAGNITUDES)[:, None]


def agree(ours: Tensor, theirs: Tensor, tolerance: float = _TOLERANCE) -> bool:
    """Compare two tensors that have a row for each token, each row relative to its own size."""
    if ours.numel() != theirs.numel():
        return False
    ours, theirs = (it.reshape(len(ours), -1).double() for it in (ours, theirs))
    return bool(((ours - theirs).abs().amax(1) <= tolerance * theirs.abs().amax(1)).all())


def as_norm(name: str, module: nn.Module) -> Normalize | None:
    """Describe the module if it is an RMSNorm or a LayerNorm with a weight."""
    tensors = dict(module.named_parameters())
    weight, bias = tensors.pop("weight", None), tensors.pop("bias", None)
    eps = next((getattr(module, it) for it in _EPS_NAMES if hasattr(module, it)), None)
    if tensors or weight is None or weight.ndim != 1 or not isinstance(eps, float):
        return None
    size = len(weight)
    x = random_rows(size).to(TRACED_DTYPE)
    try:
        y = module(x[None])
    except Exception:  # It needs a gate or another layout, so it is none of our norms.
        return None
    if not isinstance(y, Tensor) or {y.dtype, weight.dtype} != {TRACED_DTYPE}:
        return None
    if agree(F.layer_norm(x, [size], weight, bias, eps), y):
        return Normalize(name, size, eps, "unbiased layer" if bias is None else "layer")
    shifts = (it for it in (0.0, 1.0) if agree(F.rms_norm(x, [size], it + weight, eps), y))
    return next((Normalize(name, size, eps, "rms", shift) for shift in shifts), None)


def as_experts(name: str, module: Any) -> MixExperts:
    """Describe a module that calls transformers' experts interface."""
    if getattr(module, "has_post_expert_norm", False):
        raise UnsupportedError("normalises each expert's output")
    count, *sizes = module.down_proj.shape
    hidden, width = sizes[::-1] if module.is_transposed else sizes
    candidates = [SWIGLU, GEGLU] if module.has_gate else [RELU2]
    if hasattr(module, "alpha") and hasattr(module, "limit"):
        candidates.append(Activation("clamped_swiglu", module.alpha, module.limit))
    y = random_rows((1 + module.has_gate) * width)
    expected = module._apply_gate(y) if module.has_gate else module.act_fn(y)
    activation = next((it for it in candidates if agree(activate(y, it), expected)), None)
    if activation is None:
        raise UnsupportedError("has an activation that the expert kernels lack")
    if module.has_bias and not activation.is_interleaved:
        raise UnsupportedError("has experts with biases")
    sizes = ExpertSizes(count, hidden, width)
    return MixExperts(name, sizes, activation, module.has_bias, module.is_transposed)


class _AllText(TorchFunctionMode):
    """A mask may look up which image a token is of. Later tokens are text like the traced ones."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ and args[0].ndim == 2 and len(args[0].unique()) == 1:
            args = args[0], tuple(map(torch.zeros_like, args[1]))
        return func(*args, **kwargs or {})


def window_of(mask_function: Callable[..., Tensor], max_positions: int) -> int:
    """Return the sliding window that one of transformers' masks describes, or 0 for none."""
    zero = torch.zeros((), dtype=torch.int64)

    def seen_by(query: int) -> Tensor:
        keys = torch.arange(min(query + 2, max_positions))
        with _AllText():
            return mask_function(zero, zero, torch.tensor(query), keys).expand(len(keys))

    last = max_positions - 1
    window = int(seen_by(last).sum())
    for query in {min(it, last) for it in (0, window - 1, window, window + 1, last // 2, last)}:
        seen = seen_by(query)
        distances = query - torch.arange(len(seen))
        if not torch.equal(seen, (distances >= 0) & (distances < window)):
            raise UnsupportedError("has a mask that is neither causal nor a sliding window")
    return window % max_positions
