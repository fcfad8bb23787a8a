"""The encoder-only models: BERT, RoBERTa, XLM-RoBERTa, and X-MOD with its language adapters."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.activations import Activation, read_activation
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.embedding import Embedding
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.layers.norm import LayerNorm
from gpu_worker.layers.pooling import Pooling, PoolingPlan, read_pooling
from gpu_worker.loading.config import Config
from gpu_worker.loading.files import ModelFiles
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model
from gpu_worker.models.encoders import EncoderInputs, EncoderSpec, WithEncoder, read_heads, read_id
from octavo_api.v1.executor_pb2 import EncoderConfig

# These are transformers' defaults for keys that config.json omits.
_DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "pad_token_id": 1,
}
# These tensors are heads for training, which the hidden states do not depend on.
_UNUSED = ("cls.", "lm_head.", "pooler.", "embeddings.position_ids")


class _LanguageAdapters(NamedTuple):
    size: int
    has_own_norm: bool
    reuses_norm: bool
    adds_normed: bool  # or else their residual is from before the norm


@dataclass(frozen=True)
class BertSpec(EncoderSpec):
    prefix: str
    norm_eps: float
    activation: Activation
    num_stored_positions: int
    num_token_types: int
    # If this is set, positions count on from it and skip the tokens that have this id.
    pad_id: int | None
    is_pre_norm: bool
    adapters: _LanguageAdapters | None
    pooling: PoolingPlan

    def with_files(self, files: ModelFiles) -> Self:
        plan, encoder = read_pooling(files, self.hidden_size), EncoderConfig()
        encoder.CopyFrom(self.encoder)
        encoder.embedding_size, encoder.lowercases = plan.size, plan.lowercases
        encoder.max_tokens = min(encoder.max_tokens, plan.max_tokens or encoder.max_tokens)
        return replace(self, encoder=encoder, pooling=plan, max_positions=encoder.max_tokens)

    def from_other_files(self) -> bytes:
        return super().from_other_files() + self.pooling.digest()

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return Bert(self, weights, shard)


def read_spec(config: Config, family: str) -> BertSpec:
    config = config.with_defaults(
        _DEFAULTS | ({"vocab_size": 50265} if family == "roberta" else {})
    )
    config.forbid("is_decoder", "add_cross_attention")
    config.require("position_embedding_type", "absolute")
    vocab_size, hidden_size = config.get("vocab_size", int), config.get("hidden_size", int)
    num_heads, head_dim = read_heads(config, "num_attention_heads", hidden_size)
    num_stored = config.get("max_position_embeddings", int)
    pad_id = None if family == "bert" else read_id(config, "pad_token_id", num_stored - 2)
    limit = num_stored if pad_id is None else num_stored - pad_id - 1
    encoder, adapters = EncoderConfig(max_tokens=limit, embedding_size=hidden_size), None
    if family == "xmod":
        adapters = _read_adapters(config, encoder)
    return BertSpec(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        num_heads=num_heads,
        head_dim=head_dim,
        mlp_size=config.get("intermediate_size", int),
        max_positions=limit,
        is_tied=False,
        layer_kv_heads=(),
        layer_windows=(),
        layer_ropes=(),
        encoder=encoder,
        num_encoder_layers=config.get("num_hidden_layers", int),
        num_encoder_heads=num_heads,
        encoder_head_dim=head_dim,
        prefix="bert." if family == "bert" else "roberta.",
        norm_eps=config.get("layer_norm_eps", float, 1e-12),
        activation=read_activation(config, "hidden_act", "gelu"),
        num_stored_positions=num_stored,
        num_token_types=config.get("type_vocab_size", int),
        pad_id=pad_id,
        is_pre_norm=bool(adapters) and config.get("pre_norm", bool, False),
        adapters=adapters,
        pooling=PoolingPlan(hidden_size),
    )


def _read_adapters(config: Config, encoder: EncoderConfig) -> _LanguageAdapters:
    languages = config.names("languages") or ["en_XX"]
    encoder.languages.extend(languages)
    encoder.default_language = config.require("default_language", None, *languages) or ""
    return _LanguageAdapters(
        config.get("hidden_size", int) // config.get("adapter_reduction_factor", int, 2),
        config.get("adapter_layer_norm", bool, False),
        config.get("adapter_reuse_layer_norm", bool, True),
        config.get("ln_before_adapter", bool, True),
    )


class _Layer:
    def __init__(self, spec: BertSpec, weights: Weights, shard: Shard, index: int) -> None:
        prefix, hidden = f"{spec.prefix}encoder.layer.{index}.", spec.hidden_size
        linear = partial(Linear.load, weights, has_bias=True)
        norm = partial(LayerNorm, weights, size=hidden, eps=spec.norm_eps)
        self._spec = spec
        qkv = dict.fromkeys(("query", "key", "value"), hidden)
        self._qkv = linear(
            f"{prefix}attention.self.", hidden, qkv, ColumnParallel(shard, spec.head_dim)
        )
        self._attention = SelfAttention(0, spec.head_dim**-0.5)
        self._output = linear(
            prefix, hidden, {"attention.output.dense": hidden}, RowParallel(shard)
        )
        self._attention_norm = norm(f"{prefix}attention.output.LayerNorm")
        self._up = linear(
            prefix, hidden, {"intermediate.dense": spec.mlp_size}, ColumnParallel(shard)
        )
        self._down = linear(prefix, spec.mlp_size, {"output.dense": hidden}, RowParallel(shard))
        self._mlp_norm = norm(f"{prefix}output.LayerNorm")
        self.linears = [self._qkv, self._output, self._up, self._down]
        if own := spec.adapters:
            names = (f"{prefix}output.adapter_modules.{it}." for it in spec.encoder.languages)
            self._languages = [
                (linear(it, hidden, {"dense1": own.size}), linear(it, own.size, {"dense2": hidden}))
                for it in names
            ]
            self._adapter_norm = self._mlp_norm if own.reuses_norm else None
            if own.has_own_norm:
                self._adapter_norm = norm(f"{prefix}output.adapter_layer_norm")

    def __call__(self, x: Tensor, step: ForwardStep, by_language: dict[int, Tensor]) -> Tensor:
        spec, adapt = self._spec, step.adapt_tokens
        qkv = self._qkv(self._attention_norm(x) if spec.is_pre_norm else x, adapt)
        attended = self._output(self._attention(qkv, step), adapt)
        normed, total = (self._mlp_norm if spec.is_pre_norm else self._attention_norm).add(
            attended, x
        )
        x = total if spec.is_pre_norm else normed
        change = self._down(spec.activation(self._up(normed, adapt)), adapt)
        if not spec.adapters:
            return self._mlp_norm.add(change, x)[0]
        x = change.add_(x)
        normed = self._adapter_norm(x) if self._adapter_norm else x
        x = normed if spec.adapters.adds_normed else x
        for language, places in by_language.items():
            down, up_again = self._languages[language]
            change = up_again(spec.activation(down(normed.index_select(0, places), None)), None)
            x.index_add_(0, places, change)
        return x if spec.is_pre_norm else self._mlp_norm(x)


class Bert(WithEncoder):
    _spec: BertSpec

    def __init__(self, spec: BertSpec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        own, hidden = f"{spec.prefix}embeddings.", spec.hidden_size
        weights.ignore(*(spec.prefix + name for name in _UNUSED))
        shape = (spec.vocab_size, hidden)
        self.embedding = Embedding.load(weights, f"{own}word_embeddings", shape, shard)
        positions = weights.read(
            f"{own}position_embeddings.weight", spec.num_stored_positions, hidden
        )
        types = weights.read(f"{own}token_type_embeddings.weight", spec.num_token_types, hidden)
        # Every token gets the embedding of token type 0.
        self._positions = positions + types[0]
        norm = partial(LayerNorm, weights, size=hidden, eps=spec.norm_eps)
        self._first_norm = norm(f"{own}LayerNorm")
        self._layers = [
            _Layer(spec, weights, shard, index) for index in range(spec.num_encoder_layers)
        ]
        self._last_norm = norm(f"{spec.prefix}encoder.LayerNorm") if spec.is_pre_norm else None
        self._pooling = Pooling(spec.pooling, weights.device)
        self.cross_attentions = []

    def linears(self) -> list[Linear]:
        return [part for layer in self._layers for part in layer.linears]

    def encode(self, step: ForwardStep, inputs: EncoderInputs) -> Tensor:
        x = step.embed(self.embedding) + F.embedding(self._position_ids(step), self._positions)
        x = self._first_norm(x)
        for layer in self._layers:
            x = layer(x, step, inputs.by_language)
        return self._last_norm(x) if self._last_norm else x

    def pool(self, hidden: Tensor, step: ForwardStep) -> Tensor:
        return self._pooling(hidden, step)

    def forward(self, step: ForwardStep) -> Tensor:
        raise NotImplementedError("an encoder-only model has no decoder")

    def _position_ids(self, step: ForwardStep) -> Tensor:
        positions, pad_id = step.inputs.positions, self._spec.pad_id
        if pad_id is None:
            return positions
        is_counted = (step.inputs.token_ids != pad_id).long()
        totals = is_counted.cumsum(0)
        row_starts = torch.arange(len(positions), device=positions.device) - positions
        return (totals - (totals - is_counted)[row_starts]) * is_counted + pad_id


_CLASSES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "xmod": "Xmod"}
FAMILIES = {
    family: Family((f"{name}Model", f"{name}ForMaskedLM"), partial(read_spec, family=family))
    for family, name in _CLASSES.items()
}
