"""Logits processors for a worker to load. Tests apply the same functions to the reference."""

import torch


def rule(token_ids, client_id):
    """A token that depends on every token so far, and on the client."""
    return 3 + (sum(token_ids) + len(token_ids) + (client_id or 0)) % 300


def force(request_id, logits, token_ids, stream, client_id):
    assert logits.shape[:2] == (1, 1) and logits.dtype == torch.float32
    logits[..., rule(token_ids[0], client_id)] = torch.inf


def nudge(request_id, logits, token_ids, stream, client_id):
    logits *= 1.5
    logits[..., rule(token_ids[0], client_id)] += 6


def force_all(request_ids, logits, token_ids, stream, client_ids):
    for request_id, row, own_ids, client_id in zip(
        request_ids, logits, token_ids, client_ids, strict=True
    ):
        force(request_id, row, own_ids, stream, client_id)


def count_requests(request_ids, logits, token_ids, stream, client_ids):
    """Forces the id that is 100 more than the number of requests in the call."""
    for row in logits:
        row[..., 100 + len(set(request_ids))] = 1000


count_requests.is_batched = True


def spoil(request_id, logits, token_ids, stream, client_id):
    """Leaves NaN for all but the token that the client id names."""
    logits[..., torch.arange(logits.shape[-1]) != client_id] = torch.nan


def fail(request_id, logits, token_ids, stream, client_id):
    if len(token_ids[0]) >= 8:
        logits.fill_(torch.nan)
        # The last is what Python makes of a file name that is not UTF-8.
        raise (ValueError("no luck"), SystemExit("no luck"), OSError("no luck \udce9"))[client_id]
