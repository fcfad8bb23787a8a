"""Matmuls with plain and quantised weights."""

from octavo_kernels.gemm.reference import block_diagonal as _block_diagonal
from octavo_kernels.gemm.reference import dense as _dense
from octavo_kernels.gemm.reference import quantize_tokens as _quantize_tokens
from octavo_kernels.gemm.reference import quantized as _quantized
from octavo_kernels.runtime.dispatch import operation

block_diagonal_matmul = operation(_block_diagonal.block_diagonal_matmul)
gated_linear = operation(_dense.gated_linear)
linear = operation(_dense.linear)
linear_before_lora = operation(_dense.linear_before_lora)
quantize_norm = operation(_quantize_tokens.quantize_norm)
quantize_token_groups = operation(_quantize_tokens.quantize_token_groups)
quantized_gated_linear = operation(_quantized.quantized_gated_linear)
quantized_linear = operation(_quantized.quantized_linear)
