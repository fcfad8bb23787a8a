"""Rotary position embeddings and their scalings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpu_worker.loading.attention_config import FULL
from gpu_worker.loading.config import Config

_SHARE = "partial_rotary_factor"
_COMMON_KEYS = {
    "rope_type",
    "type",
    "rope_theta",
    _SHARE,
    "original_max_position_embeddings",
}


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # float32 [pairs], in radians a position
    max_positions: int
    amplitude: float = 1.0
    is_interleaved: bool = False  # a pair is two neighbours, or else one from each half

    def cos_sin(self, num_positions: int, device: torch.device) -> Tensor:
        """Returns the float32 RoPE table.

        It is [positions, 2 * pairs] with the cosines first, or [positions, pairs, 2] if
        interleaved.
        """
        return self.at(torch.arange(num_positions, device=device))

    def at(self, positions: Tensor) -> Tensor:
        """Returns those rows of the RoPE table."""
        angles = torch.outer(positions.float(), self.frequencies.to(positions.device))
        both = (angles.cos(), angles.sin())
        table = torch.stack(both, dim=2) if self.is_interleaved else torch.cat(both, dim=1)
        return table * self.amplitude


def rope_key(config: Config) -> str:
    """Returns the key of the config's RoPE section. The older one wins, as in transformers."""
    return "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"


def read_rope(
    config: Config, head_dim: int, default_share: float | None = None, is_interleaved: bool = False
) -> Rope:
    """Reads `rope_parameters`, or the older `rope_scaling` and `rope_theta`.

    Only a family with a `default_share` may rotate a part of each head.
    """
    key = rope_key(config)
    max_positions = config.get("max_position_embeddings", int)
    values = {
        "rope_theta": config.get("rope_theta", float, 10000.0),
        "original_max_position_embeddings": max_positions,
        **config.section(key).values,
    }
    if original := config.optional("original_max_position_embeddings", int):
        values["original_max_position_embeddings"] = original
    params = Config(values, f"{key}.")
    num_rotated = _rotated_dims(config, params, head_dim, default_share)
    if key == "rope_scaling":
        _check_overridden(config, params.get("rope_theta", float))
    return replace(_make_rope(params, num_rotated, max_positions), is_interleaved=is_interleaved)


def read_ropes(config: Config, head_dim: int, thetas: dict[str, float]) -> dict[str, Rope]:
    """Returns a RoPE for each layer type in `thetas`, which holds each type's default theta.

    `rope_parameters` has an object for each type. The older `rope_scaling` is for full attention.
    """
    declared = config.section("rope_parameters")
    for unknown in sorted(declared.values.keys() - thetas.keys()):
        declared.refuse(unknown, f"expected an object for each of: {', '.join(thetas)}")
    config.require(_SHARE, 1.0)
    max_positions = config.get("max_position_embeddings", int)
    ropes = {}
    for kind, theta in thetas.items():
        prefix = f"rope_parameters.{kind}."
        values = {
            "rope_theta": theta,
            "original_max_position_embeddings": max_positions,
            **(declared.section(kind).values or {"rope_type": "default"}),
        }
        if kind == FULL and (scaling := config.section("rope_scaling").values):
            prefix, values = "rope_scaling.", {**values, **scaling}
        params = Config(values, prefix)
        if values.get("rope_type") != "proportional":
            params.require(_SHARE, 1.0)
        ropes[kind] = _make_rope(params, head_dim, max_positions)
    return ropes


def _rotated_dims(
    config: Config, params: Config, head_dim: int, default_share: float | None
) -> int:
    if default_share is None:
        config.require(_SHARE, 1.0)
        params.require(_SHARE, 1.0)
        return head_dim
    if params.values.get("rope_type") == "proportional":
        params.refuse("rope_type", "this model rotates the first dimensions of each head")
    source = config if params.values.get(_SHARE) is None else params
    count = int(head_dim * source.get(_SHARE, float, default_share))
    if count % 2 or not 0 < count <= head_dim:
        source.refuse(_SHARE, f"it must take an even number of a head's {head_dim} dimensions")
    return count


def _make_rope(params: Config, num_rotated: int, max_positions: int) -> Rope:
    values, theta = params.values, params.get("rope_theta", float)
    if theta <= 1:
        params.refuse("rope_theta", "it must exceed 1")
    kind = params.require("type" if values.get("rope_type") is None else "rope_type", *_SCALINGS)
    scale, own_keys = _SCALINGS[kind]
    for unknown in sorted(values.keys() - _COMMON_KEYS - set(own_keys.split())):
        params.refuse(unknown, f"not a parameter of {kind} RoPE")
    exponents = torch.arange(0, num_rotated, 2, dtype=torch.float32) / num_rotated
    return scale(Rope(1.0 / theta**exponents, max_positions), params)


def _check_overridden(config: Config, theta: float) -> None:
    """Model cards say to add `rope_scaling` by hand. transformers then drops the model's theta."""
    overridden = config.values.get("rope_parameters")
    if isinstance(overridden, dict) and overridden.get("rope_theta", theta) != theta:
        config.refuse(
            "rope_scaling",
            f"it would replace rope_parameters, and so change rope_theta from "
            f"{overridden['rope_theta']} to {theta}; move its keys into rope_parameters",
        )


def _unscaled(rope: Rope, params: Config) -> Rope:
    return rope


def _linear(rope: Rope, params: Config) -> Rope:
    return Rope(rope.frequencies / params.get("factor", float), rope.max_positions)


def _proportional(rope: Rope, params: Config) -> Rope:
    """Only the fastest pairs turn, but they pair up and turn as they would in a whole head."""
    frequencies = rope.frequencies / params.get("factor", float, 1.0)
    frequencies[int(params.get(_SHARE, float, 1.0) * len(frequencies)) :] = 0
    return Rope(frequencies, rope.max_positions)


def _slowed(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    """Moves each frequency towards itself over `factor`, by its share from 0 to 1."""
    share = share.clamp(0, 1)
    return frequencies / factor * share + frequencies * (1 - share)


def _llama3(rope: Rope, params: Config) -> Rope:
    turns = rope.frequencies * params.get("original_max_position_embeddings", int) / math.tau
    few, many = params.get("low_freq_factor", float), params.get("high_freq_factor", float)
    if many <= few:
        params.refuse("high_freq_factor", "it must exceed low_freq_factor")
    share = (many - turns) / (many - few)
    return Rope(_slowed(rope.frequencies, params.get("factor", float), share), rope.max_positions)


def _yarn(rope: Rope, params: Config) -> Rope:
    trained = params.get("original_max_position_embeddings", int)
    factor = params.get("factor", float, rope.max_positions / trained)
    num_pairs = len(rope.frequencies)

    # The pairs that turn beta_fast and beta_slow times in the trained context bound the ramp.
    first, last = (
        num_pairs * math.log(trained / (math.tau * turns), params.get("rope_theta", float))
        for turns in (params.get("beta_fast", float, 32.0), params.get("beta_slow", float, 1.0))
    )
    if params.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * num_pairs - 1)
    share = (torch.arange(num_pairs) - first) / (last - first or 1e-3)

    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if params.values.get("mscale") and params.values.get("mscale_all_dim"):
        own, overall = params.get("mscale", float), params.get("mscale_all_dim", float)
        amplitude = (1 + growth * own) / (1 + growth * overall)
    return Rope(
        _slowed(rope.frequencies, factor, share),
        max(rope.max_positions, int(trained * factor)),
        params.get("attention_factor", float, amplitude),
    )


_SCALINGS: dict[str, tuple[Callable[[Rope, Config], Rope], str]] = {
    "default": (_unscaled, ""),
    "linear": (_linear, "factor"),
    "proportional": (_proportional, "factor"),
    # Dynamic scaling only starts past max_position_embeddings, where our context ends.
    "dynamic": (_unscaled, "factor"),
    "llama3": (_llama3, "factor low_freq_factor high_freq_factor"),
    "yarn": (
        _yarn,
        "factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate finetuned",
    ),
}
