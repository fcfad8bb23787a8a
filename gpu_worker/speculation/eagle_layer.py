"""EAGLE's one layer, from a checkpoint of EAGLE, EAGLE-2 or EAGLE-3."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.layers.adaptable import Cut
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.embedding import Embedding
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.layers.mlp import GatedMlp
from gpu_worker.layers.norm import RmsNorm
from gpu_worker.loading.config import Config
from gpu_worker.loading.matrix import DenseMatrix
from gpu_worker.loading.weights import Checkpoint
from gpu_worker.models import llama
from gpu_worker.models.base import Model, ModelSpec
from gpu_worker.models.decoder import Decoder
from gpu_worker.speculation.head_files import HeadFiles
from gpu_worker.speculation.layer_drafter import DraftLayer
from octavo_api.runtime.process import StartupError

EAGLE_FILES = ("model.safetensors", "pytorch_model.bin")
_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


def load_eagle_layer(files: HeadFiles, served: ModelSpec, model: Model) -> DraftLayer:
    keys = files.config.values.keys() & {"draft_vocab_size", "transformer_layer_config"}
    is_third = keys or any(name.endswith(".hidden_norm.weight") for name in files.names)
    return (Eagle3Layer if is_third else EagleLayer)(files, served, model)


class _LlamaLayer(DraftLayer):
    """A Llama layer from its attention's input on, which is `input_parts` hidden states wide."""

    def __init__(
        self,
        files: HeadFiles,
        config: Config,
        served: ModelSpec,
        model: Model,
        prefix: str,
        input_parts: int,
    ) -> None:
        config.require("num_hidden_layers", 1)
        # Its window is that of the cache group that it joins.
        config = config.with_values({"num_hidden_layers": 1, "layer_types": None})
        spec, shard, weights = llama.read_spec(config, "llama"), model.shard, files.weights
        _require_same("head_dim", spec.head_dim, served.layer_caches[-1].head_dim)
        spec.check_split(shard)
        super().__init__(spec, model)
        size, attn, self._eps = spec.hidden_size, f"{prefix}self_attn.", spec.norm_eps
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        self._qkv = Linear.load(
            weights,
            attn,
            input_parts * size,
            {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size},
            ColumnParallel(shard, spec.head_dim),
            has_bias=f"{attn}q_proj.bias" in files.names,
        )
        self._num_query_rows = q_size // shard.tp
        self._attention = SelfAttention(0, spec.head_dim**-0.5)
        has_bias = f"{attn}o_proj.bias" in files.names
        self._output = Linear.load(
            weights, attn, q_size, {"o_proj": size}, RowParallel(shard), has_bias=has_bias
        )
        self._mlp_norm = RmsNorm(weights, f"{prefix}post_attention_layernorm", size, self._eps)
        has_bias = f"{prefix}mlp.down_proj.bias" in files.names
        self._mlp = GatedMlp.load(
            weights, f"{prefix}mlp.", (size, spec.mlp_size), shard, has_bias=has_bias
        )

    def linears(self) -> list[Linear]:
        return [self._qkv, self._output, *self._mlp.linears()]

    def _keys_values(self, mix: Linear | None = None) -> Linear:
        """Return the key and value projections alone, fused with any `mix` before them."""
        weight, bias = self._qkv.matrix()[self._num_query_rows :], self._qkv.bias
        bias = None if bias is None else bias[self._num_query_rows :].clone()
        if mix:
            bias = bias if mix.bias is None else F.linear(mix.bias, weight, bias)
            weight = (weight.float() @ mix.matrix().float()).to(weight.dtype)
        return Linear(DenseMatrix.of(weight), {"kv": Cut(weight.shape[1], len(weight))}, bias)

    def _run(self, x: Tensor, residual: Tensor, step: ForwardStep) -> Tensor:
        attended = self._output(self._attention(self._qkv(x, None), step), None)
        x, residual = self._mlp_norm.add(attended, residual, None)
        return residual + self._mlp(x, step, False)


class EagleLayer(_LlamaLayer):
    """Reads the model's last hidden states. It has no norm before attention or before the head."""

    def __init__(self, files: HeadFiles, served: ModelSpec, model: Model) -> None:
        size = served.hidden_size
        _require_same("hidden_size", files.config.get("hidden_size", int, size), size)
        super().__init__(files, files.config, served, model, "layers.0.", 1)
        has_bias = "fc.bias" in files.names
        self._mix = Linear.load(files.weights, "", 2 * size, {"fc": size}, has_bias=has_bias)
        self._kv = self._keys_values(self._mix)

    def linears(self) -> list[Linear]:
        return [self._mix, self._kv, *super().linears()]

    def write_kv(self, embeddings: Tensor, features: Tensor, step: ForwardStep) -> None:
        self._attention.write_kv(self._kv(torch.cat((embeddings, features), 1), None), step)

    def __call__(
        self, embeddings: Tensor, features: Tensor, step: ForwardStep
    ) -> tuple[Tensor, Tensor]:
        x = self._mix(torch.cat((embeddings, features), 1), None)
        x = self._run(x, x, step)
        return x, x


class Eagle3Layer(_LlamaLayer):
    """Reads the inputs of several of the model's layers, and usually has a head of its own.

    The authors' files call the layer `midlayer`. Those of the `speculators` library call it
    `layers.0`, and nest its config.
    """

    def __init__(self, files: HeadFiles, served: ModelSpec, model: Model) -> None:
        config, weights, names = files.config, files.weights, files.names
        config.require("speculators_model_type", "eagle3")
        nested = config.section("transformer_layer_config")
        prefix = "midlayer." if "midlayer.hidden_norm.weight" in names else "layers.0."
        super().__init__(files, nested if nested.values else config, served, model, prefix, 2)
        if not isinstance(model, Decoder):
            raise StartupError("EAGLE-3 reads inner hidden states, which this model does not give")
        self._taps = _read_taps(config, served.num_layers)
        size, tap_size = self.spec.hidden_size, served.hidden_size
        width, self._tap_size = len(self._taps) * tap_size, tap_size

        def norm(name: str, size: int) -> RmsNorm:
            return RmsNorm(weights, name, size, self._eps)

        def is_set(key: str) -> bool:
            return config.get(key, bool, False)

        self._taps_norm = norm("input_norm", width) if is_set("norm_before_fc") else None
        count = len(self._taps) * is_set("fc_norm")
        self._tap_norms = [norm(f"fc_norm.{index}", tap_size) for index in range(count)]
        self._fuse = Linear.load(weights, "", width, {"fc": size}, has_bias="fc.bias" in names)
        self._embedding_norm = norm(f"{prefix}input_layernorm", size)
        self._hidden_norm = norm(f"{prefix}hidden_norm", size)
        self._output_norm = norm("norm", size)
        self._has_normed_residual = is_set("norm_before_residual")
        self._has_normed_output = is_set("norm_output")
        self._kv = self._keys_values()
        self._load_vocabulary(files, served.vocab_size, model)
        # `t2d` is the inverse of `d2t`, for training.
        if unknown := [name for name in weights.unused() if name != "t2d"]:
            raise StartupError(f"its tensor {unknown[0]} is no part of an EAGLE-3 head")

    def _load_vocabulary(self, files: HeadFiles, vocab_size: int, model: Model) -> None:
        """Load the embedding and the head. Where the files lack one, the model's is used."""
        weights, size = files.weights, self.spec.hidden_size
        if "embed_tokens.weight" in files.names:
            own = Embedding.load(weights, "embed_tokens", (vocab_size, size), model.shard)
            if not torch.equal(own.weight, model.embedding.weight):
                self.embedding = own
        if files.has("lm_head.weight"):
            header = weights.header("lm_head.weight")
            count = (
                header.shape[0] if header else files.config.get("draft_vocab_size", int, vocab_size)
            )
            self.head = Linear.load_head(weights, (count, size), model.shard, None)
            self.token_ids = torch.arange(count, device=weights.device)
            if isinstance(weights, Checkpoint) and (count != vocab_size or weights.has("d2t")):
                # The file has the distance from each of the head's ids to the model's.
                self.token_ids += weights.read_stored("d2t", ("I64", "I32"), (count,))
            if self.token_ids.min() < 0 or self.token_ids.max() >= vocab_size:
                raise StartupError(f"its d2t has ids outside the model's {vocab_size}")
        if self.embedding is model.embedding or self.head is model.head:
            _require_same("hidden_size", size, self._tap_size)

    def linears(self) -> list[Linear]:
        return [self._fuse, self._kv, *super().linears()]

    def run_model(self, model: Model, step: ForwardStep) -> tuple[Tensor, Tensor]:
        shape = (len(step.inputs.token_ids), len(self._taps), self._tap_size)
        taps = self._hidden_norm.weight.new_empty(shape)
        buffers = dict(zip(self._taps, taps.unbind(1), strict=True))
        hidden = model.forward(replace(step, taps=buffers))
        x = taps.flatten(1)
        if self._taps_norm:
            x, _ = self._taps_norm.add(x, None, None)
        if self._tap_norms:
            parts = zip(self._tap_norms, x.split(self._tap_size, 1), strict=True)
            x = torch.cat([norm.add(it.contiguous(), None, None)[0] for norm, it in parts], 1)
        return hidden, self._fuse(x, None)

    def write_kv(self, embeddings: Tensor, features: Tensor, step: ForwardStep) -> None:
        self._attention.write_kv(self._kv(self._paired(embeddings, features)[0], None), step)

    def __call__(
        self, embeddings: Tensor, features: Tensor, step: ForwardStep
    ) -> tuple[Tensor, Tensor]:
        x = self._run(*self._paired(embeddings, features), step)
        normed, _ = self._output_norm.add(x, None, None)
        return normed if self._has_normed_output else x, normed

    def _paired(self, embeddings: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the attention's input, and the residual."""
        normed, _ = self._hidden_norm.add(features, None, None)
        x = torch.cat((self._embedding_norm.add(embeddings, None, None)[0], normed), 1)
        return x, normed if self._has_normed_residual else features


def _read_taps(config: Config, num_layers: int) -> list[int]:
    """Return the layers whose inputs the head was trained on."""
    # Under `eagle_config`, as SpecForge and Model Optimizer write it, they are layers' outputs.
    holder, shift = (
        (config, 0) if config.values.get(_TAPS_KEY) else (config.section("eagle_config"), 1)
    )
    if given := holder.values.get(_TAPS_KEY):
        if not (isinstance(given, list) and all(type(it) is int for it in given)):
            holder.refuse(_TAPS_KEY, "expected a list of layer numbers")
        taps = [it + shift for it in given]
    else:
        taps = sorted((2, num_layers // 2, num_layers - 3))
    if len(set(taps)) < len(taps) or not set(taps) <= set(range(num_layers)):
        raise StartupError(f"it reads the inputs of layers {taps}, of the model's {num_layers}")
    return taps


def _require_same(name: str, own: int, served: int) -> None:
    if own != served:
        raise StartupError(f"its {name} is {own}, and the served model's is {served}")
