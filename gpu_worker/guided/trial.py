"""Compiles each new guide in a separate process before the worker compiles it.

A small guide can keep llguidance busy for hours, take all memory or overflow the stack, and a
thread cannot be stopped. So the worker builds only what a trial has built within its limits.

Run as a module, this file is a helper process. It builds the tokenizer once and then forks for
each trial, so killing a trial costs nothing and frees all its memory.
"""

import os
import resource
import signal
import string
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, NoReturn

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from gpu_worker.guided.errors import GuideError, cause
from gpu_worker.guided.lark import to_lark
from gpu_worker.guided.vocabulary import Tokens, build_tokenizer
from octavo_api.v1 import request_pb2

MAX_TRIAL_BYTES = 384 << 20
# This is half the stack of llguidance's own threads, so what fits here fits everywhere.
_STACK_BYTES = 1 << 20
# The default of 50,000 items lets an ambiguous grammar spend most of a second on each mask.
_LIMITS = LLParserLimits(step_max_items=20_000, verbose_errors=False)
_PROBE_CHARACTERS = '{[":,' + string.digits + string.ascii_letters + string.punctuation + " "
_PROBE_LENGTH = 128
_POLL_SECONDS = 0.02
# The worker sends this to a helper to stop the trial that it is running.
_STOP = None
_CAUSES_OF_DEATH: dict[int, str] = {
    signal.SIGALRM: "compiling the guide passed the time limit",
    signal.SIGABRT: f"compiling the guide takes over {MAX_TRIAL_BYTES >> 20} MiB of memory",
    signal.SIGSEGV: "the guide is nested too deeply, or has too long a chain of parts",
}


class TrialResult(NamedTuple):
    lark: str
    build_seconds: float
    # This is the memory that one parser of the grammar takes.
    num_bytes: int


def build_parser(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Compiles a grammar. llguidance releases the GIL while it does so."""
    parser = LLMatcher(tokenizer, lark, log_level=0, limits=_LIMITS)
    # A warning means that part of the guide would be ignored.
    if problem := first_mask_error(parser) or "; ".join(parser.get_grammar_warnings()):
        raise GuideError(cause(problem))
    return parser


def first_mask_error(parser: LLMatcher) -> str:
    copy = parser.deep_copy()
    copy.compute_bitmask()
    return copy.get_error()


def check_start_of_json(parser: LLMatcher, tokenizer: LLTokenizer) -> None:
    """Refuses a schema on which the parser would hit a limit soon after the output begins.

    llguidance finds that a choice is too wide only on reaching it, so this follows one output a
    character at a time, opening every object and list that it can.
    """
    parser = parser.deep_copy()
    token_ids = [i for character in _PROBE_CHARACTERS for i in tokenizer.greedy_tokenize(character)]
    for _ in range(_PROBE_LENGTH):
        mask = parser.compute_bitmask()
        # A dead end or a costly pattern on this one path need not affect other outputs.
        if (problem := parser.get_error()).startswith("Parser Error"):
            raise GuideError(f"the schema offers too many choices at one place: {cause(problem)}")
        allowed = next((i for i in token_ids if mask[i // 8] >> i % 8 & 1), None)
        if problem or allowed is None:
            return
        parser.consume_token(allowed)


class Trials:
    """Starts a helper for each concurrent trial, and keeps it until the worker exits."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._idle: list[_Helper] = []

    def run(self, guide: bytes, seconds: float, abandoned: threading.Event) -> TrialResult:
        """Blocks until the trial ends. Setting `abandoned` ends it early, with a GuideError."""
        helper = self._take()
        verdict: TrialResult | GuideError = helper.ask((guide, seconds), abandoned)
        self._idle.append(helper)
        if isinstance(verdict, GuideError):
            raise verdict
        return TrialResult(*verdict)

    def _take(self) -> "_Helper":
        with suppress(IndexError):
            while True:
                if (helper := self._idle.pop()).process.poll() is None:
                    return helper
        helper = _Helper()
        helper.ask(self._tokens, threading.Event())
        return helper


class _Helper:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__]
            quiet = subprocess.DEVNULL
            self.process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet
            )

    def ask(self, message: object, abandoned: threading.Event) -> Any:
        try:
            self._connection.send(message)
            while not self._connection.poll(_POLL_SECONDS):
                if abandoned.is_set():
                    self._connection.send(_STOP)
                    break
            return self._connection.recv()
        except (OSError, EOFError):
            self._connection.close()
            raise _death(self.process.wait()) from None


def _death(status: int) -> GuideError:
    unexpected = f"the guide's compiler exited with status {status}"
    return GuideError(_CAUSES_OF_DEATH.get(-status, unexpected))


class _Compiler:
    """The helper's side of the connection."""

    def __init__(self, worker: Connection) -> None:
        self._worker = worker
        texts, special_ids = worker.recv()
        self._tokenizer = build_tokenizer(texts)
        # The parser uses its EOS token as a signal, so a grammar can only spell that one out.
        eos_id = self._tokenizer.eos_token
        self._special_ids = {name: i for name, i in special_ids.items() if i != eos_id}

    def serve(self) -> None:
        self._worker.send(None)
        while True:
            # A stop can arrive just after its trial has ended.
            if (message := self._worker.recv()) is not _STOP:
                self._worker.send(self._fork_trial(*message))

    def _fork_trial(self, guide: bytes, seconds: float) -> object:
        reader, writer = Pipe(duplex=False)
        if not (pid := os.fork()):
            self._worker.close()
            reader.close()
            self._run_trial(guide, seconds, writer)
        writer.close()
        verdict = None
        with reader, suppress(EOFError, OSError):
            # The worker's end becomes readable when it sends a stop, and when the worker exits.
            if reader in wait([reader, self._worker]):
                verdict = reader.recv()
            else:
                os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return verdict or _death(status)

    def _run_trial(self, guide: bytes, seconds: float, results: Connection) -> NoReturn:
        try:
            threading.stack_size(_STACK_BYTES)
            thread = ThreadPoolExecutor(1)
            # A thread reserves address space when it starts, which must not count for the guide.
            max_bytes = thread.submit(psutil.Process().memory_info).result().vms + MAX_TRIAL_BYTES
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with suppress(ValueError):  # The limit is lower already, or the system has none.
                resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
            # The kernel ends a late trial, so it cannot run on even if the helper is killed.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
            signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6))
            results.send(thread.submit(self._compile, guide).result())
        except GuideError as error:
            results.send(error)
        except MemoryError:
            os.abort()
        finally:
            os._exit(1)

    def _compile(self, data: bytes) -> tuple[str, float, int]:
        """Returns a plain tuple, since a class of this module would be pickled as __main__'s."""
        guide = request_pb2.Guide.FromString(data)
        lark = to_lark(guide, self._special_ids)
        start, bytes_before = time.thread_time(), _private_bytes()
        parser = build_parser(self._tokenizer, lark)
        seconds, num_bytes = time.thread_time() - start, max(_private_bytes() - bytes_before, 0)
        if guide.HasField("json_schema"):
            check_start_of_json(parser, self._tokenizer)
        return lark, seconds, num_bytes


def _private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


if __name__ == "__main__":
    with suppress(EOFError, OSError):
        _Compiler(Connection(sys.stdin.fileno())).serve()
