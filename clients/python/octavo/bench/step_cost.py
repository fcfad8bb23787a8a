"""`verify` compares the device time of a step that verifies drafts with that of a plain step."""

import statistics
from dataclasses import dataclass
from typing import Any

from octavo.bench.drafting import DraftingServer, drafting_order, drafting_server
from octavo.bench.workloads import BenchError, random_ids
from octavo.io.terminal import echo
from octavo_api.v1.stats_pb2 import IterationStats

_PROMPT_TOKENS = 128
_OUTPUT_TOKENS = 512
_WARM_UP_TOKENS = 8
# Every token is then about as likely, so no guess is right. A draft model is the exception: it
# shares the request's random draws.
_TEMPERATURE = 100.0


@dataclass(frozen=True)
class StepCost:
    """The median step times of all runs. With drafts, only the steps with the most count."""

    workload: str
    model: str
    device: str
    method: str
    plain_step_ms: float
    step_ms: float
    ratio: float
    drafts_per_step: int
    num_plain_steps: int
    num_steps: int
    num_accepted_draft_tokens: int


def measure_step_cost(
    model: str | None,
    server: str | None,
    num_runs: int,
    max_tokens: int | None,
    settings: dict[str, Any],
) -> StepCost:
    if settings.get("adaptive_speculation") and not server:
        raise BenchError("verify needs --no-adaptive-speculation, or the server stops drafting")
    steps: dict[bool, list[IterationStats]] = {False: [], True: []}
    own = settings | {"adaptive_speculation": False}
    with drafting_server("verify", model, server, own) as target:
        # The last steps before a length limit have fewer drafts.
        room = target.client.model_info().speculation.max_draft_tokens
        for drafts in drafting_order(0):
            _decode(target, drafts, _WARM_UP_TOKENS + room)
        for run in range(num_runs):
            for drafts in drafting_order(run):
                steps[drafts] += _decode(target, drafts, (max_tokens or _OUTPUT_TOKENS) + room)
    most = max(step.num_draft_tokens for step in steps[True])
    full = [step for step in steps[True] if step.num_draft_tokens == most]
    if not most:
        raise BenchError(f"{target.method} made no drafts, so there is no step to time")
    plain_ms, ms = (statistics.median(s.latency_ms for s in some) for some in (steps[False], full))
    return StepCost(
        workload="verify",
        model=target.model,
        device=target.device,
        method=target.method,
        plain_step_ms=plain_ms,
        step_ms=ms,
        ratio=ms / plain_ms,
        drafts_per_step=most,
        num_plain_steps=len(steps[False]),
        num_steps=len(full),
        num_accepted_draft_tokens=sum(step.num_accepted_draft_tokens for step in full),
    )


def _decode(target: DraftingServer, drafts: bool, num_tokens: int) -> list[IterationStats]:
    """Return one request's decode steps, except any that it shared with another client's."""
    client = target.client
    prompt = random_ids(_PROMPT_TOKENS, client.model_info().vocab_size)
    last = max((step.iteration for step in client.stats()), default=0)
    target.generate(
        prompt, drafts, max_tokens=num_tokens, ignore_eos=True, temperature=_TEMPERATURE
    )
    # A step that was planned ahead for the request before can finish after that request has.
    steps = client.stats(last)
    start = next((index for index, step in enumerate(steps) if step.num_context_rows), 0)
    steps = [s for s in steps[start:] if (s.num_context_rows, s.num_generation_rows) == (0, 1)]
    if not steps:
        raise BenchError("verify needs an idle server, with --iter-stats-max-iterations above 0")
    return steps


def print_step_cost(cost: StepCost) -> None:
    echo(f"{cost.device}: {cost.model}, drafting by {cost.method}")
    echo(f"A plain step: {cost.plain_step_ms:.3f} ms, the median of {cost.num_plain_steps:,}")
    echo(
        f"A step with {cost.drafts_per_step} drafts: {cost.step_ms:.3f} ms, the median of "
        f"{cost.num_steps:,}, in which {cost.num_accepted_draft_tokens:,} were accepted"
    )
    echo(f"Ratio: {cost.ratio:.3f}")
