"""What a SamplingConfig may hold, and what it comes to."""

import secrets

import numpy as np

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.limits import MAX_NGRAM_SIZE
from scheduler_service.admission import bounds
from scheduler_service.batching.sequence import Sampling
from scheduler_service.output.beam_search import beam_width

MAX_TEMPERATURE = 1000
GREEDY_BELOW_TEMPERATURE = 1e-5
MAX_SEQUENCES = 128
MAX_BEAM_WIDTHS = 8
MAX_BIAS = 1e9
DEFAULT_TOP_P_MIN = 1e-6
# It keeps only the likeliest token, as any smaller one would, and is not 0 in float32.
MIN_TOP_P = 1e-12

_RANGES = {
    "temperature": (0, MAX_TEMPERATURE),
    "top_k": (0, 2**31 - 1),
    "min_p": (0, 1),
    "min_tokens": (0, 2**31 - 1),
    "repetition_penalty": (0.001, 1000),
    "presence_penalty": (-1000, 1000),
    "frequency_penalty": (-1000, 1000),
    "no_repeat_ngram_size": (0, MAX_NGRAM_SIZE),
    "length_penalty": (-10, 10),
    "early_stopping": (0, 2),
    "diversity_rate": (0, 1000),
    "mode": (0, max(pb.DecodingMode.values())),
}
_SHARES = ("top_p", "top_p_decay", "top_p_min")


def check_sampling(config: pb.SamplingConfig, vocab_size: int, max_beam_width: int) -> None:
    for descriptor, value in config.ListFields():
        name, field = descriptor.name, f"sampling.{descriptor.name}"
        if name == "top_k" and value < 0:
            raise OctavoError.invalid(field, f"must be at least 0, not {value}")
        if name in _RANGES:
            bounds.within(field, value, *_RANGES[name])
        elif name in _SHARES:
            bounds.share(field, value)
        elif name == "top_p_reset_id":
            bounds.ids_below(field, [value], vocab_size)
        elif name == "bad_words":
            bounds.words(field, value, vocab_size)
        elif name == "logit_bias":
            _check_bias(value, vocab_size)
        elif name == "beam_width":
            bounds.within(field, value, 1, max_beam_width)
        elif name == "beam_widths":
            bounds.at_most(field, len(value), MAX_BEAM_WIDTHS, "entries")
            for width in value:
                bounds.within(field, width, 1, max_beam_width)
    width = beam_width(config)
    if config.HasField("num_sequences"):
        bounds.within("sampling.num_sequences", config.num_sequences, 1, width or MAX_SEQUENCES)
    _check_mode(config, width)


def _check_bias(bias: pb.LogitBias, vocab_size: int) -> None:
    field, values = "sampling.logit_bias", np.array(bias.values)
    bounds.at_most(field, len(bias.token_ids), vocab_size, "ids")
    bounds.ids_below(field, bias.token_ids, vocab_size)
    if not len(values) == len(bias.token_ids) == len(set(bias.token_ids)):
        raise OctavoError.invalid(field, "must have one value for each id, and no id twice")
    if len(bad := values[~((np.abs(values) <= MAX_BIAS) | np.isneginf(values))]):
        problem = f"values must be within {MAX_BIAS:g} of 0, or minus infinity, not {bad[0]}"
        raise OctavoError.invalid(field, problem)


def _check_mode(config: pb.SamplingConfig, width: int) -> None:
    """A setting that would have no effect is refused, unless its value is a neutral one."""
    top_k = [("sampling.top_k", config.top_k > 1)]
    top_p = [
        ("sampling.top_p", config.HasField("top_p") and config.top_p < 1),
        ("sampling.top_p_decay", config.HasField("top_p_decay") and config.top_p_decay < 1),
    ]
    if not width:
        of_beams = [
            ("sampling.length_penalty", config.length_penalty not in (0, 1)),
            ("sampling.diversity_rate", config.diversity_rate),
            (
                "sampling.early_stopping",
                config.HasField("early_stopping") and config.early_stopping != 1,
            ),
        ]
        bounds.refuse_any(of_beams, "is for beam search; set beam_width")
    elif config.mode not in (pb.DECODING_MODE_UNSPECIFIED, pb.DECODING_MODE_BEAM_SEARCH):
        raise OctavoError.invalid("sampling.mode", "does not allow beam search")
    else:
        others = [
            ("sampling.temperature", config.temperature not in (0, 1)),
            ("sampling.min_p", config.min_p),
        ]
        bounds.refuse_any(top_k + top_p + others, "cannot be used with beam search")
    if config.mode == pb.DECODING_MODE_TOP_K:
        bounds.refuse_any(top_p, "cannot be used in the top-k mode")
    elif config.mode == pb.DECODING_MODE_TOP_P:
        bounds.refuse_any(top_k, "cannot be used in the top-p mode")


def resolve_sampling(config: pb.SamplingConfig, vocab_size: int) -> Sampling:
    is_filtered = bool(
        config.top_k or config.min_p or config.HasField("top_p") or 0 < config.top_p_decay < 1
    )
    temperature = config.temperature if config.HasField("temperature") else float(is_filtered)
    if temperature < GREEDY_BELOW_TEMPERATURE or config.top_k == 1 or beam_width(config):
        return Sampling()
    return Sampling(
        temperature,
        config.top_k if config.top_k < vocab_size else 0,
        max(config.top_p, MIN_TOP_P) if config.HasField("top_p") else 1.0,
        config.min_p,
        config.seed if config.HasField("seed") else secrets.randbits(64),
    )
