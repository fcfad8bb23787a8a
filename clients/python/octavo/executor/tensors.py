"""TensorRT-LLM's tensor formats. Callers may give torch tensors, arrays or lists."""

import io
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from octavo.client.adapter_files import FileChunk
from octavo.executor.errors import ExecutorError
from octavo.executor.request import LoraConfig, Tensor
from octavo_api.v1.executor_pb2 import GetModelInfoResponse

if TYPE_CHECKING:
    import torch

# The server takes no larger bias. Scripts force a token with float32's largest value, so biases are
# clipped to this.
_MAX_BIAS = 1e9


def to_torch(array: NDArray[Any]) -> "torch.Tensor":
    """Returns a tensor that shares the array's memory."""
    # Importing torch takes seconds, which only those who use tensors should pay.
    import torch

    return torch.from_numpy(array)


def to_array(tensor: Tensor) -> NDArray[Any]:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        # NumPy has no bfloat16.
        tensor = tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor
        tensor = tensor.numpy()
    return np.ascontiguousarray(tensor)


def to_list(ids: Tensor | None) -> list[int]:
    if ids is None:
        return []
    return list(ids.tolist() if hasattr(ids, "tolist") else ids)


def word_list(name: str, words: Tensor | None) -> list[list[int]]:
    if words is None:
        return []
    if not hasattr(words, "shape"):
        return [to_list(word) for word in words]
    if tuple(words.shape[:-1]) not in ((2,), (1, 2)):
        raise ExecutorError.invalid(name, f"a tensor must be [2, L], not {list(words.shape)}")
    token_ids, ends = to_array(words).reshape(2, -1).tolist()
    bounds = [0, *(end for end in ends if end >= 0)]
    if bounds != sorted(bounds) or bounds[-1] > len(token_ids):
        raise ExecutorError.invalid(name, "the second row must hold rising offsets into the first")
    return [token_ids[start:end] for start, end in pairwise(bounds) if end > start]


def sparse_bias(bias: Tensor, info: GetModelInfoResponse) -> dict[int, float]:
    values, width = to_array(bias).astype(np.float64), info.model_config.vocab_size_padded
    if values.ndim != 1 or not info.vocab_size <= len(values) <= width:
        problem = f"must have the shape [{width}], not {list(values.shape)}"
        raise ExecutorError.invalid("embedding_bias", problem)
    # Padding is never picked, whatever its bias.
    (token_ids,) = values[: info.vocab_size].nonzero()
    values = values[token_ids]
    values = np.where(np.isneginf(values), values, values.clip(-_MAX_BIAS, _MAX_BIAS))
    return dict(zip(token_ids.tolist(), values.tolist(), strict=True))


def matrix(name: str, tensor: Tensor, width: int) -> NDArray[Any]:
    """Checks a matrix's width.

    The wire carries no shape, so the server could not notice an error.
    """
    rows = to_array(tensor)
    if rows.ndim != 2 or rows.shape[1] != width:
        problem = f"must have the shape [rows, {width}], not {list(rows.shape)}"
        raise ExecutorError.invalid(name, problem)
    return rows


def draft_logits(logits: Tensor, info: GetModelInfoResponse) -> NDArray[np.float32]:
    """Pads a draft model's logits to the size of this model's padded vocabulary."""
    rows, width = to_array(logits).astype(np.float32), info.model_config.vocab_size_padded
    if rows.ndim != 2 or not info.vocab_size <= rows.shape[1] <= width:
        problem = f"must have the shape [tokens, {width}], not {list(rows.shape)}"
        raise ExecutorError.invalid("external_draft_tokens_config.logits", problem)
    return np.pad(rows, [(0, 0), (0, width - rows.shape[1])], constant_values=-np.inf)


def lora_files(lora: LoraConfig) -> list[FileChunk]:
    files = []
    for name, tensor in (("config", lora.config), ("weights", lora.weights)):
        file = io.BytesIO()
        np.save(file, to_array(tensor), allow_pickle=False)
        files.append((f"model.lora_{name}.npy", file.getvalue()))
    return files
