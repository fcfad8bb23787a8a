"""The plan of a step's linear attention, which runs in PyTorch on every device."""

from octavo_kernels.recurrent.reference.linear_plan import plan_linear_attention

__all__ = ["plan_linear_attention"]
