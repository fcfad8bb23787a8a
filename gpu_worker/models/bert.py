"""BERT and its kin: RoBERTa, XLM-RoBERTa, DistilBERT, MPNet, and X-MOD with language adapters."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.activations import Activation, read_activation
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.embedding import Embedding
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.layers.norm import LayerNorm
from gpu_worker.layers.relative_bias import relative_bias
from gpu_worker.loading.config import Config
from gpu_worker.loading.pooling_plan import HeadLayer, HeadLayout
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model
from gpu_worker.models.encoders import (
    EncoderInputs,
    EncoderOnly,
    EncoderOnlySpec,
    read_heads,
    read_id,
)
from octavo_api.v1.executor_pb2 import EncoderConfig
from octavo_kernels.runtime.tensors import ScoreBias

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
_UNUSED = ("cls.", "lm_head.", "pooler.", "vocab_")
# MPNet's code has these numbers, whatever its config says.
_MPNET_PAD_ID, _MPNET_BUCKETS, _MPNET_MAX_DISTANCE = 1, 32, 128
# DistilBERT's config has its own names for these keys.
_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
}


class _Names(NamedTuple):
    """What a family calls its modules. All but the first two are within a layer."""

    prefix: str
    layers: str = "encoder.layer"
    attention: str = "attention.self."
    qkv: tuple[str, ...] = ("query", "key", "value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class _Kin(NamedTuple):
    """What sets one of the families apart."""

    class_name: str
    names: _Names
    # The classification head is a linear layer with an activation, and then one for the labels.
    head: tuple[str, str, str] = ("classifier.dense", "tanh", "classifier.out_proj")
    defaults: Mapping[str, int] = {}


_KINDS = {
    "bert": _Kin("Bert", _Names("bert."), ("bert.pooler.dense", "tanh", "classifier")),
    "roberta": _Kin("Roberta", _Names("roberta."), defaults={"vocab_size": 50265}),
    "xlm-roberta": _Kin("XLMRoberta", _Names("roberta.")),
    "xmod": _Kin("Xmod", _Names("roberta.")),
    "distilbert": _Kin(
        "DistilBert",
        _Names(
            "distilbert.",
            layers="transformer.layer",
            attention="attention.",
            qkv=("q_lin", "k_lin", "v_lin"),
            output="attention.out_lin",
            attention_norm="sa_layer_norm",
            up="ffn.lin1",
            down="ffn.lin2",
            mlp_norm="output_layer_norm",
        ),
        ("pre_classifier", "relu", "classifier"),
        {"num_hidden_layers": 6},
    ),
    "mpnet": _Kin(
        "MPNet",
        _Names(
            "mpnet.",
            attention="attention.attn.",
            qkv=("q", "k", "v"),
            output="attention.attn.o",
            attention_norm="attention.LayerNorm",
        ),
        defaults={"vocab_size": 30527},
    ),
}


class _LanguageAdapters(NamedTuple):
    size: int
    has_own_norm: bool
    reuses_norm: bool
    adds_normed: bool  # or else their residual is from before the norm


@dataclass(frozen=True)
class BertSpec(EncoderOnlySpec):
    names: _Names
    norm_eps: float
    activation: Activation
    num_stored_positions: int
    has_relative_bias: bool
    # If this is set, positions count on from it and skip the tokens that have this id.
    pad_id: int | None
    is_pre_norm: bool
    adapters: _LanguageAdapters | None

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return Bert(self, weights, shard)


def read_spec(config: Config, family: str) -> BertSpec:
    kin = _KINDS[family]
    if family == "distilbert":
        own = {
            key: config.values[it] for key, it in _DISTILBERT_KEYS.items() if it in config.values
        }
        config = config.with_values(own | {"layer_norm_eps": None})
    elif family == "mpnet":
        config.require("relative_attention_num_buckets", _MPNET_BUCKETS)
        config = config.with_values({"pad_token_id": _MPNET_PAD_ID})
    config = config.with_defaults({**_DEFAULTS, **kin.defaults})
    config.forbid("is_decoder", "add_cross_attention")
    config.require("position_embedding_type", "absolute")
    vocab_size, hidden_size = config.get("vocab_size", int), config.get("hidden_size", int)
    num_heads, head_dim = read_heads(config, "num_attention_heads", hidden_size)
    num_stored = config.get("max_position_embeddings", int)
    counts_from_zero = family in ("bert", "distilbert")
    pad_id = None if counts_from_zero else read_id(config, "pad_token_id", num_stored - 2)
    limit = num_stored if pad_id is None else num_stored - pad_id - 1
    encoder, adapters = EncoderConfig(max_tokens=limit), None
    if family == "xmod":
        adapters = _read_adapters(config, encoder)
    inner, activation, last = kin.head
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
        names=kin.names,
        head_layout=HeadLayout("cls", (HeadLayer(inner, activation=activation), HeadLayer(last))),
        norm_eps=config.get("layer_norm_eps", float, 1e-12),
        activation=read_activation(config, "hidden_act", "gelu"),
        num_stored_positions=num_stored,
        num_token_types=0
        if family in ("distilbert", "mpnet")
        else config.get("type_vocab_size", int),
        has_relative_bias=family == "mpnet",
        pad_id=pad_id,
        is_pre_norm=bool(adapters) and config.get("pre_norm", bool, False),
        adapters=adapters,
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
    def __init__(
        self, spec: BertSpec, weights: Weights, shard: Shard, index: int, bias: ScoreBias | None
    ) -> None:
        names, hidden = spec.names, spec.hidden_size
        prefix = f"{names.prefix}{names.layers}.{index}."
        linear = partial(Linear.load, weights, has_bias=True)
        norm = partial(LayerNorm, weights, size=hidden, eps=spec.norm_eps)
        self._spec = spec
        qkv = dict.fromkeys(names.qkv, hidden)
        self._qkv = linear(
            prefix + names.attention, hidden, qkv, ColumnParallel(shard, spec.head_dim)
        )
        self._attention = SelfAttention(0, spec.head_dim**-0.5, bias=bias)
        self._output = linear(prefix, hidden, {names.output: hidden}, RowParallel(shard))
        self._attention_norm = norm(prefix + names.attention_norm)
        self._up = linear(prefix, hidden, {names.up: spec.mlp_size}, ColumnParallel(shard))
        self._down = linear(prefix, spec.mlp_size, {names.down: hidden}, RowParallel(shard))
        self._mlp_norm = norm(prefix + names.mlp_norm)
        self.linears = [self._qkv, self._output, self._up, self._down]
        if own := spec.adapters:
            languages = (f"{prefix}output.adapter_modules.{it}." for it in spec.encoder.languages)
            self._languages = [
                (linear(it, hidden, {"dense1": own.size}), linear(it, own.size, {"dense2": hidden}))
                for it in languages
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


class Bert(EncoderOnly):
    _spec: BertSpec

    def __init__(self, spec: BertSpec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        prefix, hidden = spec.names.prefix, spec.hidden_size
        own = f"{prefix}embeddings."
        weights.ignore(*(prefix + name for name in _UNUSED))
        shape = (spec.vocab_size, hidden)
        self.embedding = Embedding.load(weights, f"{own}word_embeddings", shape, shard)
        self._positions = weights.read(
            f"{own}position_embeddings.weight", spec.num_stored_positions, hidden
        )
        if count := spec.num_token_types:
            types = weights.read(f"{own}token_type_embeddings.weight", count, hidden)
            # The table has every position with the first type, and then with the second.
            self._positions = (types[:2, None] + self._positions).flatten(0, 1)
        bias = None
        if spec.has_relative_bias:
            name = f"{prefix}encoder.relative_attention_bias.weight"
            table = weights.read(name, _MPNET_BUCKETS, spec.num_heads)
            bias = relative_bias(table, shard, _MPNET_MAX_DISTANCE, spec.max_positions, True)
        norm = partial(LayerNorm, weights, size=hidden, eps=spec.norm_eps)
        self._first_norm = norm(f"{own}LayerNorm")
        self._layers = [
            _Layer(spec, weights, shard, index, bias) for index in range(spec.num_encoder_layers)
        ]
        self._last_norm = norm(f"{prefix}encoder.LayerNorm") if spec.is_pre_norm else None

    def linears(self) -> list[Linear]:
        return [part for layer in self._layers for part in layer.linears]

    def encode(self, step: ForwardStep, inputs: EncoderInputs) -> Tensor:
        token_ids, vocab_size = step.inputs.token_ids, self._spec.vocab_size
        places = self._position_ids(step)
        if self._spec.num_token_types > 1:
            places = places + token_ids // vocab_size * self._spec.num_stored_positions
            token_ids = token_ids % vocab_size
        x = self.embedding(token_ids, step.adapt_tokens) + F.embedding(places, self._positions)
        x = self._first_norm(x)
        for layer in self._layers:
            x = layer(x, step, inputs.by_language)
        return self._last_norm(x) if self._last_norm else x

    def _position_ids(self, step: ForwardStep) -> Tensor:
        positions, pad_id = step.inputs.positions, self._spec.pad_id
        if pad_id is None:
            return positions
        is_counted = (step.inputs.token_ids % self._spec.vocab_size != pad_id).long()
        totals = is_counted.cumsum(0)
        row_starts = torch.arange(len(positions), device=positions.device) - positions
        return (totals - (totals - is_counted)[row_starts]) * is_counted + pad_id


FAMILIES = {
    family: Family(
        (f"{kin.class_name}Model", f"{kin.class_name}ForMaskedLM"),
        partial(read_spec, family=family),
    )
    for family, kin in _KINDS.items()
}
