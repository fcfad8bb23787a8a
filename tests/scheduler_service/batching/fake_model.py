"""A model that keeps numbers in place of KV, and what it gives with no blocks, batches or steps.

A cell is a hash of the salt and of every token up to its own, and logits are a hash of all the
cells that a row reads. So any wrong cell changes the output.
"""

from dataclasses import dataclass
from hashlib import blake2b
from struct import unpack
from zlib import crc32

VOCAB_SIZE = 8


@dataclass(frozen=True)
class Script:
    """What the model does for one sequence. The wire's seed says which script a slot follows."""

    salt: str = ""
    # It enters the cells after the public ones.
    secret: str = ""
    num_public_tokens: int = 0
    # Sequences with equal prompts and variants give equal outputs.
    variant: int = 0
    max_drafts: int = 0
    # Whether some of its drafts are rejected.
    falls_short: bool = False
    # The first position whose KV is not finite.
    fails_at: int | None = None
    # No token is allowed after this one.
    dead_end: int | None = None


def next_cell(script, cells, token_id):
    last = cells[-1] if cells else crc32(script.salt.encode())
    if script.secret and len(cells) == script.num_public_tokens:
        last = hash((last, crc32(script.secret.encode())))
    return hash((last, token_id))


def cells_of(script, token_ids):
    cells = []
    for token_id in token_ids:
        cells.append(next_cell(script, cells, token_id))
    return cells


def logits_of(script, cells):
    """They serve as log-probabilities too. As whole numbers, they and their sums are exact."""
    digest = blake2b(b"%d" % hash((script.variant, *cells)), digest_size=2 * VOCAB_SIZE).digest()
    return [-float(value) for value in unpack(f"{VOCAB_SIZE}H", digest)]


def logits_after(script, token_ids):
    return logits_of(script, cells_of(script, token_ids))


def ranked(logits):
    """(token, log-probability) pairs, best first."""
    return sorted(enumerate(logits), key=lambda pair: -pair[1])


def _choices(script, prompt, output, edit):
    token_ids = [*prompt, *(token_id for token_id, _ in output)]
    return [] if token_ids[-1] == script.dead_end else ranked(edit(logits_after(script, token_ids)))


def undisturbed_run(script, prompt, num_tokens, stop_id=None, edit=list):
    output = []
    while len(output) < num_tokens and (choices := _choices(script, prompt, output, edit)):
        output.append(choices[0])
        if output[-1][0] == stop_id:
            break
    return output


def plain_beam_search(script, prompt, num_tokens, widths, stop_id=None, edit=list):
    """Each beam's output, best first. It stops once it has a full set of endings."""

    def best_first(outputs):
        return sorted(outputs, key=lambda output: -sum(logprob for _, logprob in output))

    def has_ended(output):
        return len(output) == num_tokens or output[-1][0] == stop_id

    beams, ended, num_wanted = [[]], [], max(widths)
    for length in range(num_tokens):
        width = widths[min(length, len(widths) - 1)]
        longer = best_first([*b, pair] for b in beams for pair in _choices(script, prompt, b, edit))
        ended = best_first([*ended, *filter(has_ended, longer[:width])])[:num_wanted]
        going_on = [output for output in longer if not has_ended(output)][:width]
        if len(ended) == num_wanted or not going_on:
            break
        beams = going_on
    return [*(ended or beams), *[[]] * num_wanted][:num_wanted]
