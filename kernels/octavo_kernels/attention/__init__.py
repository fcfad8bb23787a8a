"""Paged attention, RoPE and the KV cache writes."""

from octavo_kernels.attention.reference import paged as _paged
from octavo_kernels.attention.reference import rope_kv as _rope_kv
from octavo_kernels.runtime.dispatch import operation

bind_attention = operation(_paged.bind_attention, placed_by="slots")
rope_and_write_kv = operation(_rope_kv.rope_and_write_kv)
