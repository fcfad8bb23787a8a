"""Tries each new guide in a helper process, which this file also is.

A small guide can keep llguidance busy for hours, take all memory or overflow the stack, and a
thread cannot be stopped. So the worker builds only what a helper has built and survived.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from gpu_worker.guided.errors import GuideError, cause
from gpu_worker.guided.lark import to_lark
from gpu_worker.guided.preamble import with_preamble
from gpu_worker.guided.vocabulary import Tokens, build_tokenizer
from octavo_api.v1 import request_pb2

MAX_TRIAL_BYTES = 512 << 20
_MAX_HELPERS = 4
# Half of what llguidance's own threads have, so that what fits here fits everywhere.
_STACK_BYTES = 1 << 20
# The default of 50,000 items lets an ambiguous grammar spend most of a second on each mask.
_LIMITS = LLParserLimits(step_max_items=20_000, verbose_errors=False)


def build_parser(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Releases the GIL."""
    parser = LLMatcher(tokenizer, lark, log_level=0, limits=_LIMITS)
    # A warning means that part of the guide would be ignored.
    if problem := first_mask_error(parser) or "; ".join(parser.get_grammar_warnings()):
        raise GuideError(cause(problem))
    return parser


def first_mask_error(parser: LLMatcher) -> str:
    copy = parser.deep_copy()
    copy.compute_bitmask()
    return copy.get_error()


class Trials:
    """Helpers start on demand, stay warm, and exit when the worker's end of their pipe closes."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._idle: list[_Helper] = []
        self._slots = threading.Semaphore(_MAX_HELPERS)

    def run(self, guide: bytes, seconds: float) -> tuple[str, float]:
        """The guide in Lark, and the CPU seconds that building it takes."""
        with self._slots:
            helper = self._take()
            # The worker then does the same work again, in the other half of the time.
            verdict: tuple[str, float] | GuideError = helper.ask((guide, seconds / 2))
            self._idle.append(helper)
        if isinstance(verdict, GuideError):
            raise verdict
        return verdict

    def _take(self) -> "_Helper":
        with suppress(IndexError):
            while True:
                if (helper := self._idle.pop()).process.poll() is None:
                    return helper
        command = [sys.executable, "-P", "-m", __name__]
        pipe = subprocess.PIPE
        helper = _Helper(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        )
        helper.ask(self._tokens)
        return helper


@dataclass(frozen=True)
class _Helper:
    process: subprocess.Popen[bytes]

    def ask(self, message: object) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.process.communicate()
            raise GuideError(_cause_of_death(self.process.returncode)) from None


def _cause_of_death(status: int) -> str:
    causes: dict[int, str] = {
        signal.SIGALRM: "compiling the guide passed the time limit",
        signal.SIGABRT: f"compiling the guide takes over {MAX_TRIAL_BYTES >> 20} MiB of memory",
        signal.SIGSEGV: "the guide is nested too deeply, or has too long a chain of parts",
    }
    return causes.get(-status, f"the guide's compiler exited with status {status}")


def _try(
    tokenizer: LLTokenizer, special_ids: dict[str, int], data: bytes
) -> tuple[str, float] | GuideError:
    try:
        guide = request_pb2.Guide.FromString(data)
        lark = to_lark(guide, special_ids)
        if guide.HasField("preamble"):
            lark = with_preamble(lark, guide.preamble, special_ids)
        start = time.thread_time()
        build_parser(tokenizer, lark)
    except GuideError as error:
        return error
    except MemoryError:
        os.abort()
    return lark, time.thread_time() - start


def _reply(message: object) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _serve() -> None:
    texts, special_ids = pickle.load(sys.stdin.buffer)
    tokenizer = build_tokenizer(texts)
    # That one is the parser's signal, so a grammar can only spell it out.
    special_ids = {name: i for name, i in special_ids.items() if i != tokenizer.eos_token}
    threading.stack_size(_STACK_BYTES)
    thread = ThreadPoolExecutor(1)
    # A thread reserves address space when it starts, which is not the guide's doing.
    max_bytes = thread.submit(psutil.Process().memory_info).result().vms + MAX_TRIAL_BYTES
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is lower already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    # The kernel ends a late trial, so one cannot run on after the worker has been killed.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    _reply(None)
    while True:
        guide, seconds = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6))
        verdict = thread.submit(_try, tokenizer, special_ids, guide).result()
        signal.setitimer(signal.ITIMER_REAL, 0)
        _reply(verdict)


if __name__ == "__main__":
    with suppress(EOFError):
        _serve()
