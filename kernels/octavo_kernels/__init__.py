"""Triton kernels, one file for each operation, and their PyTorch versions in `reference`."""
