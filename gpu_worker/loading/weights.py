"""Where a model's tensors come from."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_worker.loading.matrix import DenseMatrix, Matrix
from gpu_worker.loading.tensor_files import Header, StoredTensor, open_tensors
from octavo_api.runtime.process import StartupError

PLAIN_DTYPES = ("F64", "F32", "F16", "BF16")
# Old checkpoints store these buffers, which follow from the config.
_DERIVED = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", ".position_ids")
# These are for a KV cache with one scale for each layer. Ours has a scale for each vector.
_KV_SCALES = (
    *(f".{side}_{what}" for side in "kv" for what in ("scale", "zero_point", "proj.output_scale")),
    ".kv_scale",
)

_WRAPPERS = ("transformer", "model", "bert", "roberta", "distilbert", "mpnet")
# Files from before transformers 4.52 have other names for a multimodal model's language model.
_OLDER_PREFIXES = (
    ("model.language_model.", "model."),
    ("model.language_model.", "language_model.model."),
    ("lm_head.", "language_model.lm_head."),
)

ALL = slice(None)
HEAD = "lm_head"
# This is the standard deviation of transformers' initialiser.
RANDOM_STD = 0.02


class MatrixPart(NamedTuple):
    module: str  # its name in transformers
    num_outputs: int  # of the whole module
    rows: slice = ALL  # the outputs that are wanted
    # If this is set, `module` names a tensor of [experts, outputs, inputs], and this indexes it.
    expert: int | None = None


class MatrixSource(NamedTuple):
    """Some modules that share an input, to be read as one matrix with their rows in order."""

    parts: tuple[MatrixPart, ...]
    num_inputs: int  # of the whole modules
    columns: slice = ALL  # the inputs that are wanted
    is_transposed: bool = False  # whether an unquantised one is stored as [inputs, outputs]
    num_experts: int = 0  # if not 0, the parts are those of this many experts, one after another
    # This marks a matrix that rounding would harm, such as a router or the head, or that its layer
    # rearranges. It is never streamed, and is quantised only if the checkpoint has it so.
    is_sensitive: bool = False


MatrixReader = Callable[["Weights", MatrixSource], Matrix]
Renaming = Callable[[dict[str, StoredTensor]], dict[str, StoredTensor]]


class Weights(ABC):
    """Hands out tensors by name, on the device and in the model's dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        # Quantisation replaces this, and streaming wraps it. It must not refer to this object:
        # the cycle would keep the files mapped, and they count against the host's memory.
        self.matrix_reader: MatrixReader = read_plain
        # Quantisation sets these too. Ranks should divide inputs at multiples of `group_inputs`.
        self.group_inputs = 1
        self.has_quantized_head = False
        self.store_head: Callable[[Tensor], Matrix] = DenseMatrix.of  # if it is read unquantised
        self._tied_names: dict[str, str] = {}
        self._ignored: tuple[str, ...] = ()

    def tie(self, name: str, tied: str) -> None:
        """Declares that two names mean one tensor, which a file may hold under either."""
        self._tied_names[name] = tied

    def ignore(self, *starts: str) -> None:
        """Declares that tensors whose names have these starts change no answer."""
        self._ignored += tuple(name for start in starts for name in _spellings(start))

    def rename(self, renaming: Renaming) -> None:  # noqa: B027
        """Gives the stored tensors, if there are any, the names under which they will be read."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Returns whether an optional tensor is stored."""

    def has_module(self, module: str) -> bool:
        """Returns whether a module's weight is stored, in whatever format."""
        return self.has(f"{module}.weight")

    def header(self, name: str) -> Header | None:
        """Returns the type and shape of a tensor, if it is stored."""
        return None

    def has_stack(self, name: str) -> bool:
        """Returns whether a tensor of stacked experts is stored, in whatever format."""
        return self.has(name)

    @abstractmethod
    def read(self, name: str, *shape: int, index: tuple[slice, ...] = ()) -> Tensor:
        """`shape` is the whole tensor's. With `index`, only that part is read."""

    def read_float32(self, name: str, *shape: int) -> Tensor:
        """Reads a tensor that would lose too much precision in the model's dtype."""
        return self.read(name, *shape).float()

    def unused(self) -> list[str]:
        return []

    def read_dense(self, source: MatrixSource) -> Tensor:
        """Reads unquantised tensors into one of [outputs, inputs]."""
        if len(source.parts) == 1:
            return self._read_part(source, source.parts[0])
        counts = [len(range(part.num_outputs)[part.rows]) for part in source.parts]
        width = len(range(source.num_inputs)[source.columns])
        whole = torch.empty(sum(counts), width, dtype=self.dtype, device=self.device)
        for rows, part in zip(whole.split(counts), source.parts, strict=True):
            rows.copy_(self._read_part(source, part))
        return whole

    def read_matrix(self, source: MatrixSource) -> Matrix:
        """Reads a layer's weight, which may be quantised or streamed."""
        return self.matrix_reader(self, source)

    def _read_part(self, source: MatrixSource, part: MatrixPart) -> Tensor:
        order = -1 if source.is_transposed else 1
        shape = (part.num_outputs, source.num_inputs)[::order]
        index = (part.rows, source.columns)[::order]
        if part.expert is None:
            weight = self.read(f"{part.module}.weight", *shape, index=index)
        else:
            own = slice(part.expert, part.expert + 1)
            weight = self.read(part.module, source.num_experts, *shape, index=(own, *index))[0]
        return weight.T if source.is_transposed else weight


def read_plain(weights: Weights, source: MatrixSource) -> Matrix:
    return DenseMatrix.of(weights.read_dense(source), is_grouped=source.num_experts > 0)


class Checkpoint(Weights):
    def __init__(self, paths: list[Path], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._tensors: dict[str, StoredTensor] = {}
        self._used: set[str] = set()
        for path in paths:
            tensors = open_tensors(path, device)
            if doubled := self._tensors.keys() & tensors.keys():
                raise StartupError(f"tensor {min(doubled)} is in both {path} and another shard")
            self._tensors.update(tensors)
        self._sorted_keys = sorted(self._tensors)

    def rename(self, renaming: Renaming) -> None:
        self._tensors = renaming(self._tensors)
        self._sorted_keys = sorted(self._tensors)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def has_module(self, module: str) -> bool:
        return bool(self._keys_of(module))

    def has_stack(self, name: str) -> bool:
        return bool(self._key(name) or self._keys_of(name, is_stack=True))

    def unused(self, module: str | None = None, is_stack: bool = False) -> list[str]:
        """Returns the tensors that nothing has read, of one module or stack or of all."""
        stored = self._keys_of(module, is_stack) if module else self._sorted_keys
        keys = (key for key in stored if not (key in self._used or key.startswith(self._ignored)))
        return sorted(key for key in keys if not key.endswith(_DERIVED + _KV_SCALES))

    def excuse_if_zero(self, key: str) -> None:
        """Counts a bias of zeros as read. AutoGPTQ gave one to every module."""
        if not self._tensors[key].read().any():
            self._used.add(key)

    def header(self, name: str) -> Header | None:
        key = self._key(name)
        return None if key is None else self._tensors[key].header()

    def read(self, name: str, *shape: int, index: tuple[slice, ...] = ()) -> Tensor:
        tensor = self.read_stored(name, PLAIN_DTYPES, shape, index)
        # On the CPU the tensor maps the file, which may be overwritten while we serve.
        return tensor.to(self.dtype, copy=self.device.type == "cpu")

    def read_float32(self, name: str, *shape: int) -> Tensor:
        return self.read_stored(name, PLAIN_DTYPES, shape).to(torch.float32, copy=True)

    def read_stored(
        self,
        name: str,
        dtypes: tuple[str, ...],
        shape: tuple[int, ...],
        index: tuple[slice, ...] = (),
    ) -> Tensor:
        """Reads a tensor in its own type, one of `dtypes`. It may map the file, so copy it."""
        key, header = self._key(name), self.header(name)
        if key is None or header is None:
            raise StartupError(f"the checkpoint has no tensor {name}")
        self._used.add(key)
        if header.dtype not in dtypes:
            raise StartupError(f"tensor {name} has the unsupported type {header.dtype}")
        if header.shape != shape:
            raise StartupError(
                f"tensor {name} has shape {list(header.shape)}, "
                f"and config.json calls for {list(shape)}"
            )
        return self._tensors[key].read(() if all(part == ALL for part in index) else index)

    def _keys_of(self, module: str, is_stack: bool = False) -> list[str]:
        """Returns the names that go on from this one with a dot, or a stack's with a suffix."""
        # A MoE model has tens of thousands of modules, too many to scan all keys for each.
        keys, (first, after) = self._sorted_keys, ("_", "`") if is_stack else (".", "/")
        return [
            key
            for name in _spellings(module)
            for key in keys[bisect_left(keys, name + first) : bisect_left(keys, name + after)]
        ]

    def _key(self, name: str) -> str | None:
        return next(
            filter(self.has, (*_spellings(name), *_spellings(self._tied_names.get(name, name)))),
            None,
        )


def older_names(name: str) -> tuple[str, ...]:
    """Returns the names that a part of a multimodal model's language model has in older files."""
    return tuple(
        old + name.removeprefix(new) for new, old in _OLDER_PREFIXES if name.startswith(new)
    )


def _spellings(name: str) -> tuple[str, ...]:
    # A model saved without its head's wrapper, as GPT-2 was, lacks the name's first part.
    first, _, rest = name.partition(".")
    names: tuple[str, ...] = (name, rest) if first in _WRAPPERS else (name,)
    names += older_names(name)
    # BERT's oldest files have TensorFlow's names for a norm's tensors.
    old = (
        it.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for it in names
    )
    return tuple(dict.fromkeys((*names, *old)))


class RandomWeights(Weights):
    """Makes the same non-zero weights each time, at the scale of transformers' initialiser."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.generator = torch.Generator(device).manual_seed(0)

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int, index: tuple[slice, ...] = ()) -> Tensor:
        is_norm_scale = len(shape) == 1 and name.endswith(".weight")
        tensor = torch.empty(shape, device=self.device, dtype=self.dtype)
        tensor.normal_(float(is_norm_scale), RANDOM_STD, generator=self.generator)
        return tensor if all(part == ALL for part in index) else tensor[index].clone()

    def _read_part(self, source: MatrixSource, part: MatrixPart) -> Tensor:
        # Each expert of a stack would otherwise make the whole stack.
        return super()._read_part(source, part._replace(expert=None))
