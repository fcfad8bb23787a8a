"""Checks a SamplingConfig against the model and the server, and fills in its defaults."""

import secrets

import numpy as np

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.options import MIN_TOP_P
from scheduler_service.admission import bounds
from scheduler_service.batching.sequence import Sampling
from scheduler_service.output.beam_search import beam_width

GREEDY_BELOW_TEMPERATURE = 1e-5
MAX_SEQUENCES = 128
MAX_BEAM_WIDTHS = 8
MAX_BIAS = 1e9


def check_sampling(config: pb.SamplingConfig, vocab_size: int, max_beam_width: int) -> None:
    """Checks the fields whose limits are not constants that `OPTIONS` could declare."""
    if config.HasField("top_p_reset_id"):
        bounds.ids_below("sampling.top_p_reset_id", [config.top_p_reset_id], vocab_size)
    if config.HasField("logit_bias"):
        _check_bias(config.logit_bias, vocab_size)
    if config.bad_words:
        bounds.words("sampling.bad_words", config.bad_words, vocab_size)
    if allowed := config.allowed_token_ids:
        bounds.at_most("sampling.allowed_token_ids", len(allowed), vocab_size, "ids")
        bounds.ids_below("sampling.allowed_token_ids", allowed, vocab_size)
    if config.HasField("beam_width"):
        bounds.within("sampling.beam_width", config.beam_width, 1, max_beam_width)
    bounds.at_most("sampling.beam_widths", len(config.beam_widths), MAX_BEAM_WIDTHS, "entries")
    for width in config.beam_widths:
        bounds.within("sampling.beam_widths", width, 1, max_beam_width)
    width = beam_width(config)
    if config.HasField("num_sequences"):
        bounds.within("sampling.num_sequences", config.num_sequences, 1, width or MAX_SEQUENCES)
    if width and config.mode not in (pb.DECODING_MODE_UNSPECIFIED, pb.DECODING_MODE_BEAM_SEARCH):
        raise OctavoError.invalid("sampling.mode", "does not allow beam search")


def _check_bias(bias: pb.LogitBias, vocab_size: int) -> None:
    field, values = "sampling.logit_bias", np.array(bias.values)
    bounds.at_most(field, len(bias.token_ids), vocab_size, "ids")
    bounds.ids_below(field, bias.token_ids, vocab_size)
    if not len(values) == len(bias.token_ids) == len(set(bias.token_ids)):
        raise OctavoError.invalid(field, "must have one value for each id, and no id twice")
    if len(bad := values[~((np.abs(values) <= MAX_BIAS) | np.isneginf(values))]):
        problem = f"values must be within {MAX_BIAS:g} of 0, or minus infinity, not {bad[0]}"
        raise OctavoError.invalid(field, problem)


def resolve_sampling(config: pb.SamplingConfig, vocab_size: int) -> Sampling:
    """Returns the sampler's parameters. With no temperature and no filter, they are greedy."""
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
