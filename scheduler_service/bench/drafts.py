"""Replays real edits and prose through the planner, to compare the suffix drafter with ngram.

No model runs. A draft is accepted if it is the text's next token, and a step takes the time that
`--step-costs` gives it. docs/benchmarking.md describes the command.
"""

import argparse
import json
import subprocess
import sys
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer

from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1.kv_pb2 import CacheGroup
from scheduler_service.batching.drafts import DraftLimits
from scheduler_service.batching.planner import Planner, PlannerLimits
from scheduler_service.batching.policies import POLICIES
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import Guess, StepPlan, StepResult
from scheduler_service.batching.step_times import StepSizes
from scheduler_service.batching.suffixes import Tokens, longest_matches
from scheduler_service.kv.manager import KvManager
from scheduler_service.kv.sequence_blocks import SequenceBlocks

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# `octavo bench verify` measured these on an H100, at the 8B shape.
_STEP_COSTS = "4:1.105,31:1.198"
_PLAIN_STEP_SECONDS = 0.005
_SOURCE_SUFFIXES = ("py", "c", "cc", "cpp", "h", "cu", "go", "rs", "java", "js", "ts", "rb", "cs")
_FILE_BYTES = range(1000, 16001)
_PROSE_PROMPT_TOKENS, _PROSE_ANSWER_TOKENS = 64, 512
_MAX_TOKENS, _TOKENS_PER_BLOCK = 1 << 16, 64
# The worker's prompt lookup treats matches of this length or more as equally good.
_NGRAM_TOKENS = 8


class Pair(NamedTuple):
    prompt: list[int]
    answer: list[int]


class Method(NamedTuple):
    name: str
    max_ngram_drafts: int = 0
    max_suffix_drafts: int = 0
    has_one_tenant: bool = False


METHODS = (
    Method("ngram", max_ngram_drafts=4),
    Method("ngram, up to 31 drafts", max_ngram_drafts=31),
    Method("suffix", max_suffix_drafts=31),
    Method("suffix, with earlier outputs", max_suffix_drafts=31, has_one_tenant=True),
)


@dataclass(frozen=True)
class Replay:
    workload: str
    method: str
    num_requests: int
    num_output_tokens: int
    tokens_per_step: float
    drafts_per_step: float
    implied_speed_up: float


def read_edits(repository: Path) -> Iterator[tuple[str, str]]:
    """Yields prompts and answers: each source file's latest change, with the old file to edit."""

    def git(*arguments: str) -> bytes:
        command = ["git", "-C", str(repository), *arguments]
        return subprocess.run(command, check=True, capture_output=True).stdout

    patterns = (f"*.{suffix}" for suffix in _SOURCE_SUFFIXES)
    options = ("-z", "--raw", "--no-abbrev", "--no-renames", "--no-merges", "--diff-filter=M")
    fields = git("log", *options, "--format=", "--max-count=5000", "--", *patterns).split(b"\0")
    seen = set()
    for change, path in zip(fields[::2], fields[1::2], strict=False):
        *_, old_id, new_id, _ = change.decode().split()
        if path in seen or old_id == new_id:
            continue
        seen.add(path)
        old, new = (git("cat-file", "blob", blob) for blob in (old_id, new_id))
        if len(old) in _FILE_BYTES and len(new) in _FILE_BYTES:
            prompt = b"Edit %s, and give the whole file.\n\n```\n%s```\n" % (path, old)
            yield prompt.decode(errors="replace"), new.decode(errors="replace")


def cut_prose(token_ids: list[int]) -> Iterator[Pair]:
    size = _PROSE_PROMPT_TOKENS + _PROSE_ANSWER_TOKENS
    for start in range(0, len(token_ids) - size + 1, size):
        middle = start + _PROSE_PROMPT_TOKENS
        yield Pair(token_ids[start:middle], token_ids[middle : start + size])


def worker_drafts(known: Tokens, guess: Guess | None, count: int) -> list[int]:
    """Drafts as the worker's kernels do: from a guess that still holds, or by prompt lookup."""
    if guess:
        newest, expected = known[guess.start :].tolist(), guess.token_ids.tolist()
        if expected[: len(newest)] == newest and len(expected) > len(newest):
            return (expected[len(newest) :] + [0] * count)[:count]
    _, starts = longest_matches(known, known[-_NGRAM_TOKENS:])
    drafts: list[int] = np.resize(known[starts[-1] if starts else -1 :], count).tolist()
    return drafts


class _ReplayWorker:
    """Answers one request's steps from its text, and adds up their costs."""

    def __init__(self, pair: Pair, costs: dict[int, float]) -> None:
        self.num_steps = self.num_drafts = 0
        self.cost = 0.0
        self._text = np.array(pair.prompt + pair.answer, np.int32)
        self._num_known = len(pair.prompt)
        self._costs = costs

    def answer(self, step: StepPlan) -> StepResult:
        (sequence,) = step.scheduled_tokens
        start, count = self._num_known, step.drafts.get(sequence, 0)
        num_new = 1
        if count:
            drafts = worker_drafts(self._text[:start], step.guesses.get(sequence), count)
            num_new += int(np.cumprod(self._text[start : start + count] == drafts).sum())
        self._num_known += num_new
        cost = float(np.interp(count, list(self._costs), list(self._costs.values())))
        self.num_steps += 1
        self.num_drafts += count
        self.cost += cost
        return StepResult(
            step.number,
            [sequence.epoch],
            [self._num_known - 1],
            [num_new],
            self._text[start : self._num_known].tolist(),
            [0.0] * num_new,
            cost * _PLAIN_STEP_SECONDS,
            num_drafts=[count] if count else [],
        )


def replay(
    workload: str, pairs: list[Pair], method: Method, costs: dict[int, float], depth: int = 2
) -> Replay:
    """Runs the requests one at a time, with `depth` steps in flight."""
    group = CacheGroup(layers=[0], num_blocks=_MAX_TOKENS // _TOKENS_PER_BLOCK)
    kv = KvManager(b"", _TOKENS_PER_BLOCK, [group], KvCacheSettings(), max_step_tokens=_MAX_TOKENS)
    drafts = DraftLimits(
        method.max_ngram_drafts, 128, True, method.max_suffix_drafts, StepSizes(free_tokens=256)
    )
    limits = PlannerLimits(1, _MAX_TOKENS, depth, drafts=drafts)
    planner, workers = Planner(kv, limits, POLICIES["max-utilization"]), []
    for index, pair in enumerate(pairs):
        blocks = SequenceBlocks("" if method.has_one_tenant else str(index))
        length = len(pair.prompt) + len(pair.answer)
        sequence = Sequence(array("i", pair.prompt), len(pair.prompt), length, blocks=blocks)
        sequence.max_drafts = 127
        planner.queues.add(sequence)
        workers.append(worker := _ReplayWorker(pair, {0: 1.0} | costs))
        results: deque[StepResult] = deque()
        while len(sequence.token_ids) < length:
            while step := planner.plan():
                results.append(worker.answer(step))
            planner.reconcile(results.popleft())
        planner.queues.remove(sequence)
    num_tokens = sum(len(pair.answer) for pair in pairs)
    num_steps = sum(worker.num_steps for worker in workers)
    return Replay(
        workload,
        method.name,
        len(pairs),
        num_tokens,
        num_tokens / num_steps,
        sum(worker.num_drafts for worker in workers) / num_steps,
        num_tokens / sum(worker.cost for worker in workers),
    )


def _step_costs(text: str) -> dict[int, float]:
    pairs = (part.split(":") for part in text.split(","))
    costs = dict(sorted((int(count), float(ratio)) for count, ratio in pairs))
    if not all(count > 0 and 0 < ratio < np.inf for count, ratio in costs.items()):
        raise ValueError(text)
    return costs


def _read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--repository", type=Path, default=Path(), help="a git repository, by default this one")
    add("--prose", type=Path, help="a text file to replay as well")
    add("--requests", type=int, default=64, help="the most requests in each workload")
    add("--tokenizer", default=_TOKENIZER, help="a Hugging Face id or a model's folder")
    add(
        "--step-costs",
        type=_step_costs,
        default=_STEP_COSTS,
        metavar="DRAFTS:RATIO,...",
        help="a step's time with so many drafts, over a plain step's (default: %(default)s)",
    )
    add("--pipeline-depth", type=int, default=2, choices=range(1, 5), help="steps in flight")
    add("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.requests < 1:
        parser.error("--requests must be at least 1")
    return arguments


def _read_workloads(arguments: argparse.Namespace) -> dict[str, list[Pair]]:
    path = Path(arguments.tokenizer, "tokenizer.json")
    tokenizer = Tokenizer.from_str(
        Path(path if path.exists() else hf_hub_download(arguments.tokenizer, path.name)).read_text()
    )

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    edits = islice(read_edits(arguments.repository), arguments.requests)
    workloads = {"edits": [Pair(encode(prompt), encode(answer)) for prompt, answer in edits]}
    if arguments.prose:
        # Line breaks at a fixed width would cut matches short, and a model writes none.
        text = " ".join(arguments.prose.read_text(errors="replace").split())
        workloads["prose"] = list(islice(cut_prose(encode(text)), arguments.requests))
    for name, pairs in workloads.items():
        if not pairs:
            raise ValueError(f"found no {name} to replay")
    return workloads


def main() -> None:
    arguments = _read_arguments()
    try:
        workloads = _read_workloads(arguments)
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: git: {error.stderr.decode(errors='replace').strip()}")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    rows = [
        replay(name, pairs, method, arguments.step_costs, arguments.pipeline_depth)
        for name, pairs in workloads.items()
        for method in METHODS
    ]
    if arguments.json:
        Console().print_json(json.dumps([asdict(row) for row in rows]))
        return
    figures = ("Tokens/step", "Drafts/step", "Implied speed-up")
    table = Table("Workload", "Method", "Requests", "Tokens", *figures, box=None)
    for row in rows:
        values = (row.tokens_per_step, row.drafts_per_step, row.implied_speed_up)
        counts = (f"{row.num_requests:,}", f"{row.num_output_tokens:,}")
        table.add_row(row.workload, row.method, *counts, *(f"{value:.2f}" for value in values))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
