"""Convolutions and scans with recurrent state."""

from octavo_kernels.recurrent.reference import conv as _conv
from octavo_kernels.recurrent.reference import lru as _lru
from octavo_kernels.recurrent.reference import ssm as _ssm
from octavo_kernels.runtime.dispatch import operation

causal_conv = operation(_conv.causal_conv)
rg_lru = operation(_lru.rg_lru)
selective_scan = operation(_ssm.selective_scan)
