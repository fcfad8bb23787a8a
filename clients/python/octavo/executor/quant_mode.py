"""TensorRT-LLM's QuantMode: a set of flags, with its numbering."""

from dataclasses import dataclass
from typing import Self

_INT4, _INT8, _ACTIVATIONS, _PER_CHANNEL, _PER_TOKEN, _PER_GROUP = (1 << bit for bit in range(6))
_INT8_KV, _FP8_KV, _FP8_QDQ, _FP8_ROWWISE = (1 << bit for bit in range(6, 10))

_SMOOTH_QUANT = "W8A8_SQ_"
_ALGORITHMS: dict[str | None, int] = {
    None: 0,
    "W8A16": _INT8,
    "W4A16": _INT4,
    "W4A16_AWQ": _INT4 | _PER_GROUP,
    "W4A8_AWQ": _INT4 | _PER_GROUP,
    "W4A16_GPTQ": _INT4 | _PER_GROUP,
    "FP8": _FP8_QDQ,
    "FP8_ROWWISE": _PER_CHANNEL | _PER_TOKEN | _FP8_ROWWISE,
    # These are newer than the flags, which can say no more about them.
    **dict.fromkeys(("FP8_BLOCK_SCALES", "NVFP4", "MXFP4"), _PER_GROUP),
    "MIXED_PRECISION": 0,
}
_KV_ALGORITHMS = {None: 0, "INT8": _INT8_KV, "FP8": _FP8_KV}


@dataclass(frozen=True, slots=True)
class QuantMode:
    """Flags that describe a model's quantisation. `+` is their union, and `-` clears flags."""

    value: int = 0

    @classmethod
    def none(cls) -> Self:
        return cls()

    @classmethod
    def int4_weights(cls) -> Self:
        return cls(_INT4)

    @classmethod
    def int8_weights(cls) -> Self:
        return cls(_INT8)

    @classmethod
    def activations(cls) -> Self:
        return cls(_ACTIVATIONS)

    @classmethod
    def per_channel_scaling(cls) -> Self:
        return cls(_PER_CHANNEL)

    @classmethod
    def per_token_scaling(cls) -> Self:
        return cls(_PER_TOKEN)

    @classmethod
    def per_group_scaling(cls) -> Self:
        return cls(_PER_GROUP)

    @classmethod
    def int8_kv_cache(cls) -> Self:
        return cls(_INT8_KV)

    @classmethod
    def fp8_kv_cache(cls) -> Self:
        return cls(_FP8_KV)

    @classmethod
    def fp8_qdq(cls) -> Self:
        return cls(_FP8_QDQ)

    @classmethod
    def from_description(
        cls,
        quantize_weights: bool = False,
        quantize_activations: bool = False,
        per_token: bool = False,
        per_channel: bool = False,
        per_group: bool = False,
        use_int4_weights: bool = False,
        use_int8_kv_cache: bool = False,
        # The misspelling is TensorRT-LLM's.
        use_fp8_kv_kache: bool = False,
        use_fp8_qdq: bool = False,
    ) -> Self:
        flags = {
            _INT4 if use_int4_weights else _INT8: quantize_weights,
            _ACTIVATIONS: quantize_activations,
            _PER_TOKEN: per_token,
            _PER_CHANNEL: per_channel,
            _PER_GROUP: per_group,
            _INT8_KV: use_int8_kv_cache,
            _FP8_KV: use_fp8_kv_kache,
            _FP8_QDQ: use_fp8_qdq,
        }
        return cls(sum(flag for flag, is_set in flags.items() if is_set))

    @classmethod
    def use_smooth_quant(cls, per_token: bool = False, per_channel: bool = False) -> Self:
        return cls.from_description(True, True, per_token, per_channel)

    @classmethod
    def use_weight_only(cls, use_int4_weights: bool = False, per_group: bool = False) -> Self:
        return cls.from_description(True, per_group=per_group, use_int4_weights=use_int4_weights)

    @classmethod
    def from_quant_algo(
        cls, quant_algo: str | None = None, kv_cache_quant_algo: str | None = None
    ) -> Self:
        """Returns the flags for TensorRT-LLM's names of algorithms, or raises ValueError."""
        if kv_cache_quant_algo not in _KV_ALGORITHMS:
            raise ValueError(f"kv_cache_quant_algo {kv_cache_quant_algo!r} is not INT8 or FP8")
        if quant_algo and quant_algo.startswith(_SMOOTH_QUANT):
            mode = cls.use_smooth_quant("PER_TOKEN" in quant_algo, "PER_CHANNEL" in quant_algo)
        elif quant_algo in _ALGORITHMS:
            mode = cls(_ALGORITHMS[quant_algo])
        else:
            known = ", ".join(filter(None, _ALGORITHMS))
            raise ValueError(f"quant_algo {quant_algo!r} is not {known} or {_SMOOTH_QUANT}...")
        return mode + cls(_KV_ALGORITHMS[kv_cache_quant_algo])

    def is_set(self, mode: "QuantMode") -> bool:
        return self.value & mode.value == mode.value

    @property
    def has_int4_weights(self) -> bool:
        return bool(self.value & _INT4)

    @property
    def has_int8_weights(self) -> bool:
        return bool(self.value & _INT8)

    @property
    def has_activations(self) -> bool:
        return bool(self.value & _ACTIVATIONS)

    @property
    def has_per_channel_scaling(self) -> bool:
        return bool(self.value & _PER_CHANNEL)

    @property
    def has_per_token_scaling(self) -> bool:
        return bool(self.value & _PER_TOKEN)

    @property
    def has_per_group_scaling(self) -> bool:
        return bool(self.value & _PER_GROUP)

    @property
    def has_static_activation_scaling(self) -> bool:
        return not self.has_per_token_scaling

    @property
    def has_int8_kv_cache(self) -> bool:
        return bool(self.value & _INT8_KV)

    @property
    def has_fp8_kv_cache(self) -> bool:
        return bool(self.value & _FP8_KV)

    @property
    def has_fp8_qdq(self) -> bool:
        return bool(self.value & _FP8_QDQ)

    @property
    def has_kv_cache_quant(self) -> bool:
        return self.has_int8_kv_cache or self.has_fp8_kv_cache

    def __add__(self, other: "QuantMode") -> Self:
        return type(self)(self.value | other.value)

    def __sub__(self, other: "QuantMode") -> Self:
        return type(self)(self.value & ~other.value)
