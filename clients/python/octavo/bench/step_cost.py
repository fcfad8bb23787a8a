"""`verify` measures what drafts cost: in a step that verifies them, and when none is accepted."""

import secrets
import statistics
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.bench.drafting import drafting_server
from octavo.bench.workloads import BenchError, random_ids
from octavo.client.request import Options
from octavo.client.sync_client import Client
from octavo.io.terminal import echo
from octavo_api.v1.stats_pb2 import IterationStats

_PROMPT_TOKENS = 128
_OUTPUT_TOKENS = 512
_WARM_UP_TOKENS = 8
# The suffix drafter could give far more, but this makes it comparable with the other chains.
_SUFFIX_DRAFTS = 4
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
    num_sequences: int
    input_tokens: int
    plain_step_ms: float
    step_ms: float
    ratio: float
    drafts_per_step: int  # for each sequence
    num_plain_steps: int
    num_steps: int
    num_accepted_draft_tokens: int
    # This is the output rate when the server chooses its drafts, over the rate without any.
    kept_rate: float
    num_chosen_draft_tokens: int


class _Run(NamedTuple):
    seconds: float
    steps: list[IterationStats]  # those in which all the requests, and no others, were decoding


def measure_step_cost(
    model: str | None,
    server: str | None,
    num_runs: int,
    max_tokens: int | None,
    settings: dict[str, Any],
    input_tokens: int | None = None,
    num_sequences: int | None = None,
) -> StepCost:
    input_tokens, num_sequences = input_tokens or _PROMPT_TOKENS, num_sequences or 1
    with drafting_server("verify", model, server, settings) as target:
        info = target.client.model_info()
        most = info.speculation.max_draft_tokens
        usual = _SUFFIX_DRAFTS if target.method.startswith("suffix") else most
        count = min(settings.get("max_draft_tokens") or usual, most)
        prompts = [random_ids(input_tokens, info.vocab_size) for _ in range(num_sequences)]
        # The runs share a tenant, so that only the warm-up computes the prompts. The last steps
        # before the length limit have fewer drafts.
        common: Options = {
            "tenant": f"octavo-bench-{secrets.token_hex(8)}",
            "max_tokens": (max_tokens or _OUTPUT_TOKENS) + count,
            "ignore_eos": True,
            "temperature": _TEMPERATURE,
        }
        ways: dict[str, Options] = {
            "plain": common | {"max_draft_tokens": 0},
            "chosen": common,
            "forced": common | {"min_draft_tokens": count, "max_draft_tokens": count},
        }
        target.client.generate(prompts, **ways["forced"] | {"max_tokens": _WARM_UP_TOKENS + count})
        runs: dict[str, list[_Run]] = {name: [] for name in ways}
        for run in range(num_runs):
            # The order reverses in each run, so that a drift in speed favours none.
            for name in list(ways)[:: -1 if run % 2 else 1]:
                runs[name].append(_decode(target.client, prompts, ways[name]))
    plain, chosen, forced = ([step for run in runs[name] for step in run.steps] for name in ways)
    most = max(step.num_draft_tokens for step in forced)
    if not most:
        raise BenchError(f"{target.method} made no drafts, so there is no step to time")
    full = [step for step in forced if step.num_draft_tokens == most]
    plain_ms, ms = (statistics.median(step.latency_ms for step in some) for some in (plain, full))
    return StepCost(
        workload="verify",
        model=target.model,
        device=target.device,
        method=target.method,
        num_sequences=num_sequences,
        input_tokens=input_tokens,
        plain_step_ms=plain_ms,
        step_ms=ms,
        ratio=ms / plain_ms,
        drafts_per_step=most // num_sequences,
        num_plain_steps=len(plain),
        num_steps=len(full),
        num_accepted_draft_tokens=sum(step.num_accepted_draft_tokens for step in full),
        kept_rate=min(runs["plain"]).seconds / min(runs["chosen"]).seconds,
        num_chosen_draft_tokens=sum(step.num_draft_tokens for step in chosen),
    )


def _decode(client: Client, prompts: list[list[int]], options: Options) -> _Run:
    last = max((step.iteration for step in client.stats()), default=0)
    started = time.perf_counter()
    client.generate(prompts, **options)
    seconds = time.perf_counter() - started
    # A step that was planned ahead for the requests before can finish after they have.
    steps = client.stats(last)
    start = next((index for index, step in enumerate(steps) if step.num_context_rows), 0)
    rows = (0, len(prompts))
    steps = [it for it in steps[start:] if (it.num_context_rows, it.num_generation_rows) == rows]
    if not steps:
        raise BenchError(
            f"no step decoded all {len(prompts)} requests. verify needs an idle server with room "
            "for them, enough --output-tokens, and --iter-stats-max-iterations above 0"
        )
    return _Run(seconds, steps)


def print_step_cost(cost: StepCost) -> None:
    echo(f"{cost.device}: {cost.model}, drafting by {cost.method}")
    echo(f"Sequences: {cost.num_sequences:,}, with prompts of {cost.input_tokens:,} tokens")
    echo(f"A plain step: {cost.plain_step_ms:.3f} ms, the median of {cost.num_plain_steps:,}")
    echo(
        f"A step with {cost.drafts_per_step} drafts each: {cost.step_ms:.3f} ms, the median of "
        f"{cost.num_steps:,}, in which {cost.num_accepted_draft_tokens:,} were accepted"
    )
    echo(f"Ratio: {cost.ratio:.3f}")
    echo(
        f"Left to choose, the server made {cost.num_chosen_draft_tokens:,} drafts, and kept "
        f"{cost.kept_rate:.3f} of the rate without any"
    )
