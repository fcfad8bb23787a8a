"""Routing and grouped matmuls for a mixture of experts (MoE)."""
