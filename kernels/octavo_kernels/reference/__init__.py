"""The PyTorch version of each kernel: the CPU path, and what the kernel is tested against.

Each function's docstring is the contract for both. Nothing here imports Triton.
"""
