"""Linear attention, which runs in PyTorch on every device."""

from octavo_kernels.recurrent.reference.linear_attention import gated_delta_net, mamba2

__all__ = ["gated_delta_net", "mamba2"]
