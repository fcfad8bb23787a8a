"""T5, and Flan-T5 with its gated MLPs."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.activations import ACTIVATIONS
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.cross_attention import CrossAttention, unless_skipped
from gpu_worker.layers.embedding import Embedding
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.layers.relative_bias import relative_bias
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model
from gpu_worker.models.encoders import EncoderInputs, EncoderSpec, WithEncoder, read_id
from octavo_api.v1.executor_pb2 import EncoderConfig
from octavo_kernels.elementwise import add_rms_norm, gated_gelu, gated_silu
from octavo_kernels.runtime.tensors import ScoreBias

# T5's positions are relative, so it has no limit of its own.
_MAX_POSITIONS = 8192
_BIAS = "block.0.layer.{}Attention.relative_attention_bias.weight"
# These are transformers' defaults for keys that config.json omits.
_DEFAULTS = {
    "vocab_size": 32128,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_layers": 6,
    "num_heads": 8,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "pad_token_id": 0,
}
# Each value of feed_forward_proj gives an activation's name, and whether it is gated.
_MLPS = {
    "relu": ("relu", False),
    "gelu": ("gelu", False),
    "gated-gelu": ("gelu_new", True),
    "gated-silu": ("silu", True),
}


@dataclass(frozen=True)
class T5Spec(EncoderSpec):
    norm_eps: float
    activation: str
    is_gated: bool
    num_buckets: int
    max_distance: int
    scales_output: bool

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return T5(self, weights, shard)


def read_spec(config: Config) -> T5Spec:
    config = config.with_defaults(_DEFAULTS)
    vocab_size, num_layers = config.get("vocab_size", int), config.get("num_layers", int)
    num_heads, head_dim = config.get("num_heads", int), config.get("d_kv", int)
    if head_dim % 2:
        config.refuse("d_kv", "it must be even")
    num_decoder_layers = config.get("num_decoder_layers", int, num_layers)
    activation, is_gated = _MLPS[config.require("feed_forward_proj", *_MLPS)]
    config.require("dense_act_fn", activation)
    config.require("is_gated_act", is_gated)
    num_buckets = config.get("relative_attention_num_buckets", int)
    max_distance = config.get("relative_attention_max_distance", int)
    if not 4 <= num_buckets < 2 * max_distance:
        config.refuse("relative_attention_num_buckets", "expected 4 to twice the max distance")
    start_ids = [read_id(config, f"{it}_token_id", vocab_size) for it in ("decoder_start", "pad")]
    start_id = next((it for it in start_ids if it is not None), 0)
    # Older files say this by untying the head. Whether it is tied shows in the weights.
    was_tied = config.get("tie_word_embeddings", bool, True)
    return T5Spec(
        vocab_size=vocab_size,
        hidden_size=config.get("d_model", int),
        num_heads=num_heads,
        head_dim=head_dim,
        mlp_size=config.get("d_ff", int),
        max_positions=_MAX_POSITIONS,
        is_tied=True,
        layer_kv_heads=(num_heads,) * num_decoder_layers,
        layer_windows=(0,) * num_decoder_layers,
        layer_ropes=(None,) * num_decoder_layers,
        encoder=EncoderConfig(
            has_decoder=True, max_tokens=_MAX_POSITIONS, decoder_start_ids=[start_id]
        ),
        num_encoder_layers=num_layers,
        num_encoder_heads=num_heads,
        encoder_head_dim=head_dim,
        norm_eps=config.get("layer_norm_epsilon", float, 1e-6),
        activation=activation,
        is_gated=is_gated,
        num_buckets=num_buckets,
        max_distance=max_distance,
        scales_output=config.get("scale_decoder_outputs", bool, was_tied),
    )


def _relative_bias(spec: T5Spec, weights: Weights, shard: Shard, stack: str) -> ScoreBias:
    table = weights.read(f"{stack}.{_BIAS.format('0.Self')}", spec.num_buckets, spec.num_heads)
    return relative_bias(table, shard, spec.max_distance, _MAX_POSITIONS, stack == "encoder")


class _Layer:
    def __init__(
        self, spec: T5Spec, weights: Weights, shard: Shard, stack: str, index: int, bias: ScoreBias
    ) -> None:
        prefix, is_decoder = f"{stack}.block.{index}.layer.", stack == "decoder"
        hidden, inner = spec.hidden_size, spec.num_heads * spec.head_dim
        linear = partial(Linear.load, weights, has_bias=False)
        by_heads, summed = ColumnParallel(shard, spec.head_dim), RowParallel(shard)
        self.norms = [
            weights.read(f"{prefix}{part}.layer_norm.weight", hidden)
            for part in range(2 + is_decoder)
        ]
        own = f"{prefix}0.SelfAttention."
        self.qkv = linear(own, hidden, dict.fromkeys("qkv", inner), by_heads)
        self.attention = SelfAttention(index * is_decoder, 1.0, bias=bias)
        self.output = linear(own, inner, {"o": hidden}, summed)
        self.linears, self.cross = [self.qkv, self.output], None
        if is_decoder:
            own = f"{prefix}1.EncDecAttention."
            parts = [
                linear(own, hidden, {"q": inner}, by_heads),
                linear(own, hidden, dict.fromkeys("kv", inner), by_heads),
                linear(own, inner, {"o": hidden}, summed),
            ]
            self.cross = CrossAttention(index, 1.0, *parts)
            self.linears += parts
        own = f"{prefix}{1 + is_decoder}.DenseReluDense."
        ups = dict.fromkeys(("wi_0", "wi_1") if spec.is_gated else ("wi",), spec.mlp_size)
        self.up = linear(own, hidden, ups, ColumnParallel(shard))
        self.down = linear(own, spec.mlp_size, {"wo": hidden}, summed)
        self.linears += (self.up, self.down)


class T5(WithEncoder):
    _spec: T5Spec

    def __init__(self, spec: T5Spec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        shape = (spec.vocab_size, spec.hidden_size)
        weights.tie("decoder.embed_tokens.weight", "shared.weight")
        weights.ignore("shared.weight", f"decoder.{_BIAS.format('1.EncDec')}")
        self.embedding = Embedding.load(weights, "decoder.embed_tokens", shape, shard)
        self._encoder_embedding = self.embedding
        if weights.has("encoder.embed_tokens.weight"):
            self._encoder_embedding = Embedding.load(weights, "encoder.embed_tokens", shape, shard)
        self._layers, self._norms = {}, {}
        counts = {"encoder": spec.num_encoder_layers, "decoder": len(spec.layer_windows)}
        for stack, count in counts.items():
            bias = _relative_bias(spec, weights, shard, stack)
            self._layers[stack] = [
                _Layer(spec, weights, shard, stack, i, bias) for i in range(count)
            ]
            self._norms[stack] = weights.read(f"{stack}.final_layer_norm.weight", spec.hidden_size)
        self.cross_attentions = [it.cross for it in self._layers["decoder"] if it.cross]
        self._load_head(weights, "shared")

    def linears(self) -> list[Linear]:
        return [part for own in self._layers.values() for it in own for part in it.linears]

    def encode(self, step: ForwardStep, inputs: EncoderInputs) -> Tensor:
        return self._run("encoder", self._encoder_embedding(step.inputs.token_ids, None), step)

    def forward(self, step: ForwardStep) -> Tensor:
        x = self._run("decoder", step.embed(self.embedding), step)
        x = x.index_select(0, step.inputs.last_tokens)
        return x.mul_(self._spec.hidden_size**-0.5) if self._spec.scales_output else x

    def _run(self, stack: str, x: Tensor, step: ForwardStep) -> Tensor:
        spec, adapt = self._spec, step.adapt_tokens
        eps, residual = spec.norm_eps, None
        activate = ACTIVATIONS[spec.activation]
        if spec.is_gated:
            activate = gated_silu if spec.activation == "silu" else gated_gelu
        for layer in self._layers[stack]:
            x, residual = add_rms_norm(x, residual, layer.norms[0], eps)
            x = layer.output(layer.attention(layer.qkv(x, adapt), step), adapt)
            if layer.cross:
                x, residual = add_rms_norm(x, residual, layer.norms[1], eps)
                x = unless_skipped(step, layer.cross(x, step), 0.0)
            x, residual = add_rms_norm(x, residual, layer.norms[-1], eps)
            x = layer.down(activate(layer.up(x, adapt)), adapt)
        return add_rms_norm(x, residual, self._norms[stack], eps)[0]


FAMILIES = {"t5": Family(("T5ForConditionalGeneration",), read_spec, overflows_float16=True)}
