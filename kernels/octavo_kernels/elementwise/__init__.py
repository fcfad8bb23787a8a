"""Norms and activations."""

from octavo_kernels.elementwise.reference import activation as _activation
from octavo_kernels.elementwise.reference import norm as _norm
from octavo_kernels.runtime.dispatch import operation

activate = operation(_activation.activate)
gated_gelu = operation(_activation.gated_gelu)
gated_silu = operation(_activation.gated_silu)
sigmoid_gate = operation(_activation.sigmoid_gate)
soft_cap = operation(_activation.soft_cap)
add_layer_norm = operation(_norm.add_layer_norm)
add_rms_norm = operation(_norm.add_rms_norm)
sandwich_norm = operation(_norm.sandwich_norm)
