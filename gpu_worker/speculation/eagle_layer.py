"""EAGLE's one layer, from a checkpoint in the layout of EAGLE and EAGLE-2."""

import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.adaptable import Cut
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.loading.config import Config
from gpu_worker.loading.matrix import DenseMatrix
from gpu_worker.models import llama
from gpu_worker.models.base import ModelSpec
from gpu_worker.speculation.head_files import HeadFiles
from octavo_api.runtime.process import StartupError
from octavo_kernels.elementwise import add_rms_norm, gated_silu

EAGLE_FILES = ("model.safetensors", "pytorch_model.bin")


class EagleLayer:
    """A Llama layer with no norm before its attention, which borrows the embedding and the head.

    It is tensor-parallel like the served model, because its KV lies in that model's blocks.
    """

    def __init__(self, files: HeadFiles, served: ModelSpec, shard: Shard) -> None:
        if any(name.startswith("midlayer.") for name in files.names):
            raise StartupError("it is for EAGLE-3, and only EAGLE and EAGLE-2 are supported")
        files.config.require("num_hidden_layers", 1)
        # Its window is that of the cache group that it joins.
        values = {"num_hidden_layers": 1, **files.config.values, "layer_types": None}
        self.spec = spec = llama.read_spec(Config(values), "llama")
        sizes = {"hidden_size": served.hidden_size, "head_dim": served.layer_caches[-1].head_dim}
        for name, wanted in sizes.items():
            if (own := getattr(spec, name)) != wanted:
                raise StartupError(f"its {name} is {own}, and the served model's is {wanted}")

        spec.check_split(shard)

        def load(
            prefix: str, num_inputs: int, parts: dict[str, int], split: ColumnParallel | RowParallel
        ) -> Linear:
            has_bias = f"{prefix}{next(iter(parts))}.bias" in files.names
            return Linear.load(files.weights, prefix, num_inputs, parts, split, has_bias=has_bias)

        size, attn, mlp = spec.hidden_size, "layers.0.self_attn.", "layers.0.mlp."
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        qkv = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        gate_up = dict.fromkeys(("gate_proj", "up_proj"), spec.mlp_size)
        self._mix = load("", 2 * size, {"fc": size}, ColumnParallel(WHOLE))
        self._qkv = load(attn, size, qkv, ColumnParallel(shard, spec.head_dim))
        self.keys_values = _fold(self._mix, self._qkv, q_size // shard.tp)
        self._attention = SelfAttention(0, spec.head_dim**-0.5)
        self._output = load(attn, q_size, {"o_proj": size}, RowParallel(shard))
        self._norm = files.weights.read("layers.0.post_attention_layernorm.weight", size)
        self._gate_up = load(mlp, size, gate_up, ColumnParallel(shard))
        self._down = load(mlp, spec.mlp_size, {"down_proj": size}, RowParallel(shard))

    @property
    def num_bytes(self) -> int:
        layers = (self._mix, self._qkv, self._output, self._gate_up, self._down)
        return sum(it.stored.num_bytes for it in layers)

    def __call__(self, x: Tensor, step: ForwardStep) -> Tensor:
        """Each row of `x` is a token's embedding, followed by the hidden state before it."""
        x = self._mix(x, None)
        attended = self._output(self._attention(self._qkv(x, None), step), None)
        x, residual = add_rms_norm(attended, x, self._norm, self.spec.norm_eps)
        return residual + self._down(gated_silu(self._gate_up(x, None)), None)


def _fold(mix: Linear, qkv: Linear, q_size: int) -> Linear:
    """Fuse `mix` with the key and value projections, which are all that a context token needs."""
    later = qkv.matrix()[q_size:]
    weight = (later.float() @ mix.matrix().float()).to(later.dtype)
    bias = None if qkv.bias is None else qkv.bias[q_size:].clone()
    if mix.bias is not None:
        bias = F.linear(mix.bias, later, bias)
    return Linear(DenseMatrix.of(weight), {"keys_values": Cut(mix.num_inputs, len(weight))}, bias)
