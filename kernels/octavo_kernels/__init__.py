"""Triton kernels and their PyTorch references.

Each package exports its operations, such as `octavo_kernels.gemm.linear`. An operation runs its
reference on the CPU and its Triton kernels elsewhere: see `runtime/dispatch.py`.
"""
