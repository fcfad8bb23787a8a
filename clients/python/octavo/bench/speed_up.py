"""`quote` and `write` measure what speculative decoding gains, one request at a time."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.table import Table

from octavo.bench.chat_tasks import TASKS
from octavo.bench.drafting import DraftingServer, drafting_order, drafting_server
from octavo.bench.report import NO_CLAIM, wide_console
from octavo.bench.workloads import SMALL_CHAT_MODEL

_MAX_TOKENS = 160
_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class SpeedUp:
    """The figures of one task or of all, from each request's best run. Counts are with drafts."""

    workload: str
    task: str
    model: str
    device: str
    method: str
    num_output_tokens: int
    plain_rate: float
    rate: float
    speed_up: float
    num_draft_tokens: int
    num_accepted_draft_tokens: int
    tokens_per_step: float
    outputs_are_equal: bool
    caveat: str | None


class _Answer(NamedTuple):
    seconds: float
    token_ids: tuple[int, ...]
    num_steps: int
    num_drafts: int
    num_accepted: int


# This holds a task's answer in each run, keyed by whether the server drafted.
_Answers = dict[bool, list[_Answer]]


def measure_speed_ups(
    names: list[str],
    model: str | None,
    server: str | None,
    num_runs: int,
    max_tokens: int | None,
    settings: dict[str, Any],
) -> Iterator[SpeedUp]:
    caveat = NO_CLAIM if settings.get("random_weights") else None
    with drafting_server(names[0], model or SMALL_CHAT_MODEL, server, settings) as target:
        for drafts in drafting_order(0):
            _ask(target, TASKS["quote"]["repeat"], drafts, _WARM_UP_TOKENS)
        for name in names:
            answers: dict[str, _Answers] = {task: {False: [], True: []} for task in TASKS[name]}
            for run in range(num_runs):
                for index, (task, text) in enumerate(TASKS[name].items()):
                    for drafts in drafting_order(run + index):
                        answer = _ask(target, text, drafts, max_tokens or _MAX_TOKENS)
                        answers[task][drafts].append(answer)
            for task, own in answers.items():
                yield _summarize(target, name, task, [own], caveat)
            yield _summarize(target, name, "all", list(answers.values()), caveat)


def _ask(target: DraftingServer, text: str, drafts: bool, max_tokens: int) -> _Answer:
    """Stop at the end id, because past it a model loops, which any drafter would guess."""
    messages, started = [{"role": "user", "content": text}], time.perf_counter()
    result = target.generate(messages, drafts, max_tokens=max_tokens, metrics=True)
    seconds, metrics = time.perf_counter() - started, result.metrics
    assert metrics is not None
    return _Answer(
        seconds,
        tuple(result.token_ids),
        metrics.last_step - metrics.first_step + 1,
        metrics.num_draft_tokens,
        metrics.num_accepted_draft_tokens,
    )


def _summarize(
    target: DraftingServer, name: str, task: str, tasks: list[_Answers], caveat: str | None
) -> SpeedUp:
    plain, drafted = ([min(own[drafts]) for own in tasks] for drafts in (False, True))
    num_tokens = sum(len(answer.token_ids) for answer in drafted)
    return SpeedUp(
        workload=name,
        task=task,
        model=target.model,
        device=target.device,
        method=target.method,
        num_output_tokens=num_tokens,
        plain_rate=_rate(plain),
        rate=_rate(drafted),
        speed_up=_rate(drafted) / _rate(plain),
        num_draft_tokens=sum(answer.num_drafts for answer in drafted),
        num_accepted_draft_tokens=sum(answer.num_accepted for answer in drafted),
        tokens_per_step=num_tokens / sum(answer.num_steps for answer in drafted),
        outputs_are_equal=all(
            len({answer.token_ids for answer in own[False] + own[True]}) == 1 for own in tasks
        ),
        caveat=caveat,
    )


def _rate(answers: list[_Answer]) -> float:
    return sum(len(answer.token_ids) for answer in answers) / sum(a.seconds for a in answers)


def print_speed_ups(rows: list[SpeedUp]) -> None:
    rates = ("Tokens/s off", "Tokens/s on", "Speed-up")
    drafts = ("Proposed", "Accepted", "Tokens/step")
    table = Table("Workload", "Task", "Tokens", *rates, *drafts, "Outputs", box=None)
    for row in rows:
        table.add_row(
            row.workload,
            row.task,
            f"{row.num_output_tokens:,}",
            f"{row.plain_rate:,.1f}",
            f"{row.rate:,.1f}",
            f"{row.speed_up:.2f}",
            f"{row.num_draft_tokens:,}",
            f"{row.num_accepted_draft_tokens:,}",
            f"{row.tokens_per_step:.2f}",
            "equal" if row.outputs_are_equal else "differ",
        )
    first, console = rows[0], wide_console()
    console.print(f"{first.device}: {first.model}, drafting by {first.method}", table)
    if first.caveat:
        console.print(first.caveat)
