"""Stands in for CUDA graphs on a CPU, and fails wherever a real graph would go wrong.

A real graph freezes its launches at capture, with every Python value and every address. Here a
replay calls the function again, and must make the same calls as it did at capture. The kernels'
references are not followed, since they read on the host what the kernels read on the device.
"""

import sys
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# Each of these makes the host wait for the device or copy to it, which a capture forbids.
_FORBIDDEN = {"item", "tolist", "numpy", "nonzero", "tensor", "new_tensor", "as_tensor"}
_FORBIDDEN |= {"__bool__", "__int__", "__float__", "__index__"}


def _is_in_reference():
    frame = sys._getframe(2)
    while frame and frame.f_code is not _calls_of.__code__:
        if "/reference/" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


def _address(tensor):
    return tensor.data_ptr() - tensor.storage_offset() * tensor.itemsize


def _tensors(values):
    return [it for it in tree_leaves(values) if isinstance(it, torch.Tensor) and not it.is_mkldnn]


class _Recorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        # These tensors stay alive, so that no other can take one's address.
        self._temporaries = {}

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        inputs = {_address(it) for it in _tensors((arguments, keywords))}
        for tensor in _tensors(result):
            if _address(tensor) not in inputs:
                self._temporaries[_address(tensor)] = tensor
        if not _is_in_reference():
            assert function.__name__ not in _FORBIDDEN, f"a graph cannot call {function.__name__}"
            values = map(self._describe, tree_leaves((arguments, keywords)))
            self.calls.append((function.__name__, *values))
        return result

    def _describe(self, value):
        if not _tensors(value):
            return id(value) if isinstance(value, torch.Tensor) else value
        is_fixed = value.numel() and _address(value) not in self._temporaries
        return value.shape, value.dtype, value.data_ptr() if is_fixed else None


def _calls_of(function):
    with _Recorder() as recorder:
        return function(), recorder.calls


class GraphStandIn:
    def __init__(self):
        self.replayed = []  # the key of each graph that has been replayed
        self.is_capturing = False

    def capture(self, functions, prepare=lambda key: None, pool=None):
        replays = {}
        for key, function in functions.items():
            prepare(key)
            self.is_capturing = True
            replays[key] = partial(self._replay, key, function, _calls_of(function)[1])
            self.is_capturing = False
        return replays

    def _replay(self, key, function, captured):
        self.replayed.append(key)
        result, calls = _calls_of(function)
        for now, then in zip(calls, captured, strict=True):
            assert now == then, f"the graph of {key} has frozen {then}, and now needs {now}"
        return result
