from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.recurrent.linear_tensors import (
    CHUNK_TOKENS,
    KEY_LOG_TOKENS,
    L2_NORM_EPS,
    LOG_TOKENS,
    LinearBatch,
    LinearState,
    LinearWeights,
)


def gated_delta_net(
    qkv: Tensor,
    gate: Tensor,
    betas: Tensor,
    time_steps: Tensor,
    weights: LinearWeights,
    state: LinearState,
    batch: LinearBatch,
) -> Tensor:
    """Computes all of a gated delta net between its projections, as [tokens, value width].

    The first four are columns of the input projection, whose tokens may lie apart. `qkv` has all
    the queries, then the keys, then the values. `gate` is [tokens, value width], and the other two
    are [tokens, value heads]. transformers calls those three z, b and a. For each token:

        q, k, v = silu(conv(qkv)), with q and k scaled to length 1
        S = exp(A softplus(time step + its bias)) S
        S = S + k (v - k S) sigmoid(beta)
        output = rms_norm(q S / sqrt(key dim)) silu(gate), with a norm for each value head

    The outputs of padding tokens are undefined.
    """
    shape = weights.shape
    rows, key_heads = list(_rows(batch)), (shape.num_key_heads, shape.key_dim)
    widths = (shape.key_width, shape.key_width, shape.value_width)
    q, k, v = _convolve(qkv, weights, state, rows).split(widths, dim=1)
    q, k = (it.unflatten(1, key_heads) for it in (q, k))
    q, k = (it * (it.square().sum(2, keepdim=True) + L2_NORM_EPS).rsqrt() for it in (q, k))
    log_decays = weights.a * F.softplus(time_steps.float() + weights.time_step_bias)
    v = v.unflatten(1, (-1, shape.value_dim))
    out = _attend(q * shape.key_dim**-0.5, k, v, log_decays, betas.float().sigmoid(), state, rows)
    out = F.rms_norm(out, (shape.value_dim,), weights.norm.float(), weights.norm_eps)
    return (out.flatten(1) * F.silu(gate.float())).to(qkv.dtype)


def mamba2(
    xbc: Tensor,
    gate: Tensor,
    time_steps: Tensor,
    weights: LinearWeights,
    state: LinearState,
    batch: LinearBatch,
) -> Tensor:
    """Computes all of a Mamba-2 mixer between its projections, as [tokens, value width].

    The first three are columns of the input projection, whose tokens may lie apart. `xbc` has x,
    then B, then C, which are the values, keys and queries. `gate` is [tokens, value width], and
    `time_steps` is [tokens, value heads]. For each token:

        x, B, C = silu(conv(xbc))
        dt = softplus(time step + its bias), clamped to its limit
        S = exp(A dt) S + B x dt
        output = rms_norm((C S + D x) silu(gate)), with a norm for each key head's value heads

    The outputs of padding tokens are undefined.
    """
    assert weights.d is not None
    shape = weights.shape
    rows, key_heads = list(_rows(batch)), (shape.num_key_heads, -1)
    widths = (shape.value_width, shape.key_width, shape.key_width)
    x, b, c = _convolve(xbc, weights, state, rows).split(widths, dim=1)
    x, b, c = x.unflatten(1, (-1, shape.value_dim)), *(it.unflatten(1, key_heads) for it in (b, c))
    dt = F.softplus(time_steps.float() + weights.time_step_bias).clamp(*weights.time_step_limit)
    out = _attend(c, b, x * dt[..., None], weights.a * dt, None, state, rows)
    out = (out + weights.d[:, None] * x).flatten(1) * F.silu(gate.float())
    out = out.unflatten(1, key_heads)
    out = F.rms_norm(out, out.shape[2:], eps=weights.norm_eps)
    return (out.flatten(1) * weights.norm).to(xbc.dtype)


class _Row(NamedTuple):
    slot: int
    tokens: slice
    positions: Tensor
    logged: Tensor  # the positions of the earlier tokens that are in the log
    has_folded: bool
    is_prefill: bool


def _rows(batch: LinearBatch) -> Iterator[_Row]:
    """Yields the prefills first, because a sequence's drafts continue from its prefill."""
    tables = [(batch.decodes, batch.num_logged, False)]
    if own := batch.prefills:
        used = slice(int(own.batch.num_long_rows))
        tables.insert(0, (own.batch.rows[used], own.num_logged[used], True))
    for table, num_logged, is_prefill in tables:
        words = torch.column_stack((table, num_logged))
        for slot, start, count, earlier, logged in words[table[:, 2] > 0].tolist():
            positions = torch.arange(earlier - logged, earlier + count, device=table.device)
            new, old = positions[logged:], positions[:logged]
            yield _Row(slot, slice(start, start + count), new, old, earlier > logged, is_prefill)


def _convolve(x: Tensor, weights: LinearWeights, state: LinearState, rows: list[_Row]) -> Tensor:
    out, num_kept = x.new_zeros(x.shape, dtype=torch.float32), len(weights.conv) - 1
    for row in rows:
        ring, own = state.conv[row.slot], out[row.tokens]
        before = row.positions[0] + torch.arange(-num_kept, 0, device=x.device)
        inputs = torch.cat((ring[before % len(ring)].where(before[:, None] >= 0, 0), x[row.tokens]))
        for first, tap in enumerate(weights.conv):
            own.addcmul_(inputs[first : first + len(own)], tap)
        kept = slice(-num_kept if row.is_prefill else 0, None)
        ring[row.positions[kept] % len(ring)] = x[row.tokens][kept]
    if weights.conv_bias is not None:
        out += weights.conv_bias
    return F.silu(out)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decays: Tensor,
    betas: Tensor | None,
    state: LinearState,
    rows: list[_Row],
) -> Tensor:
    """Returns q S for each token. Without `betas`, a token's update is just its value."""
    out, group = torch.zeros_like(v), v.shape[1] // k.shape[1]
    by_head = [it.repeat_interleave(group, 1).transpose(0, 1) for it in (q, k)]
    by_head += [it.transpose(0, 1) for it in (v, log_decays, betas) if it is not None]
    for row in rows:
        folded, keys, updates, sums = (it[row.slot] for it in state[1:])
        is_split, decayed = keys.dtype == torch.bfloat16, 0 * log_decays[0]
        s = _load_folded(folded, is_split) if row.has_folded else torch.zeros_like(folded)
        if len(row.logged):
            old = row.logged % LOG_TOKENS
            old_keys = keys[:, row.logged % KEY_LOG_TOKENS].repeat_interleave(group, 0)
            s = _fold(s, old_keys.float(), updates[:, old].float(), sums[:, old])
            if len(row.logged) + len(row.positions) <= LOG_TOKENS:
                decayed = sums[:, old[-1]]
            elif not row.is_prefill:
                _store_folded(folded, s, is_split)
        for first in range(row.tokens.start, row.tokens.stop, CHUNK_TOKENS):
            chunk = slice(first, min(first + CHUNK_TOKENS, row.tokens.stop))
            outputs, u, g = _chunk(s, *(it[:, chunk] for it in by_head))
            out[chunk] = outputs.transpose(0, 1)
            if row.is_prefill:
                s = _fold(s, by_head[1][:, chunk], u, g)
                _store_folded(folded, s, is_split)
            else:
                keys[:, row.positions % KEY_LOG_TOKENS] = k[chunk].transpose(0, 1).to(keys.dtype)
                updates[:, row.positions % LOG_TOKENS] = u.to(updates.dtype)
                sums[:, row.positions % LOG_TOKENS] = decayed[:, None] + g
    return out


def _chunk(
    s: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor, betas: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs, updates and summed log decays of [heads, tokens, ...] that follow S."""
    g = log_decays.cumsum(1)
    from_start, between = g.exp()[..., None], (g[..., None] - g[:, None]).tril().exp().tril()
    u = v
    if betas is not None:
        # Each update corrects for the updates before it, so they solve a triangular system.
        system, errors = betas[..., None] * between * (k @ k.mT), v - from_start * (k @ s)
        u = torch.linalg.solve_triangular(
            system, betas[..., None] * errors, upper=False, unitriangular=True
        )
    return from_start * (q @ s) + (between * (q @ k.mT)) @ u, u, g


def _halves(folded: Tensor) -> tuple[Tensor, ...]:
    return folded.view(torch.int16).view(len(folded), 2, *folded.shape[1:]).unbind(1)


def _load_folded(folded: Tensor, is_split: bool) -> Tensor:
    if not is_split:
        return folded
    rounded, rest = _halves(folded)
    return ((rounded.int() << 16) + rest).view(torch.float32)


def _store_folded(folded: Tensor, s: Tensor, is_split: bool) -> None:
    if not is_split:
        folded.copy_(s)
        return
    bits, (rounded, rest) = s.view(torch.int32), _halves(folded)
    rounded.copy_((bits + 0x8000) >> 16)
    rest.copy_(bits)


def _fold(s: Tensor, k: Tensor, u: Tensor, g: Tensor) -> Tensor:
    last = g[:, -1:]
    return last.exp()[..., None] * s + k.mT @ ((last - g).exp()[..., None] * u)
