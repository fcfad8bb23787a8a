"""Convolutions, scans and linear attention, all with recurrent state."""

from octavo_kernels.recurrent.reference import conv as _conv
from octavo_kernels.recurrent.reference import linear_attention as _linear_attention
from octavo_kernels.recurrent.reference import linear_plan as _linear_plan
from octavo_kernels.recurrent.reference import lru as _lru
from octavo_kernels.recurrent.reference import ssm as _ssm
from octavo_kernels.runtime.dispatch import operation

causal_conv = operation(_conv.causal_conv)
gated_delta_net = operation(_linear_attention.gated_delta_net)
mamba2 = operation(_linear_attention.mamba2)
plan_linear_attention = operation(_linear_plan.plan_linear_attention)
rg_lru = operation(_lru.rg_lru)
selective_scan = operation(_ssm.selective_scan)
