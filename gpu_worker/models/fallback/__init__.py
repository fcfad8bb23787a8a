"""Serves a model type that has no file of ours, by tracing transformers' own module.

In the order that they run: `skeleton` builds the module without its weights, `tracing` records its
forward pass as a `graph` of PyTorch calls and our `operations`, `fusion` puts in our fused kernels,
`check` compares the result with the untouched module, and `model` loads and runs it.
"""
