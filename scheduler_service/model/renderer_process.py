"""A child process of the scheduler that renders chats, one at a time, within hard limits.

An adapter's template is a tenant's code, and any template can be slow on large input. In its own
process it cannot hold the scheduler's GIL or memory, and the kernel can stop it at any point.
"""

import importlib
import resource
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection

from octavo_api.v1 import request_pb2 as pb
from scheduler_service.model.chat_template import ChatError, ChatRendering, ChatTemplate
from scheduler_service.model.control_tokens import ControlTokens, MarkedText, Quoter
from scheduler_service.model.jinja_sandbox import OutputTooLargeError
from scheduler_service.model.renderer_protocol import (
    RendererSetup,
    RenderJob,
    RenderResult,
    pack,
    unpack,
)

MAX_MEMORY_BYTES = 384 << 20

_MAX_CACHED_TEMPLATES = 256
_MAX_CACHED_VOCABULARIES = 16
# Jinja imports these on first use, by when this process can open no more files.
_LATE_IMPORTS = ("encodings.unicode_escape", "html", "jinja2.constants", "jinja2.debug", "pprint")


class TemplateCache:
    """Renders chats for one tokenizer, and keeps the templates that it has compiled."""

    def __init__(self, setup: RendererSetup) -> None:
        self._setup = setup
        self._control_tokens = ControlTokens(setup.special, setup.markup, setup.mark)
        self._compiled = lru_cache(_MAX_CACHED_TEMPLATES)(self._compile)
        self._quoter = lru_cache(_MAX_CACHED_TEMPLATES)(self._make_quoter)

    def render(self, job: RenderJob, chat: pb.Chat) -> MarkedText:
        """A chat without messages has its templates compiled, and gives the first one's format."""
        templates = {name: self._compiled(source) for name, source in job.templates.items()}
        quoter = self._quoter(tuple(templates.values()), job.image_token)
        if not chat.messages:
            call_format = next(iter(templates.values())).call_format
            return MarkedText(call_format.name if call_format else "", False)
        return ChatRendering(chat, templates, job).render(self._control_tokens, quoter)

    def _compile(self, source: str) -> ChatTemplate:
        return ChatTemplate(source, self._setup.variables, self._control_tokens)

    def _make_quoter(self, templates: tuple[ChatTemplate, ...], image_token: str) -> Quoter | None:
        if self._setup.trusts_text:
            return None
        tokens, keywords = {*self._setup.special, image_token} - {""}, set[str]()
        for template in templates:
            tokens |= template.markup
            keywords |= template.jinja.constants | template.jinja.attributes
        return Quoter(tokens, keywords)


def _answer(templates: TemplateCache, job: RenderJob, chat: pb.Chat) -> tuple[RenderResult, bytes]:
    field = "prompt.chat"
    try:
        text, has_quotes = templates.render(job, chat)
        return RenderResult(has_quotes), text.encode()
    except ChatError as error:
        field, problem = error.field, str(error)
    except OutputTooLargeError:
        problem = f"the chat template writes more than the limit of {job.max_chars} characters"
    except MemoryError:
        problem = f"the chat template needs more than the limit of {MAX_MEMORY_BYTES >> 20} MiB"
    except UnicodeError:
        problem = "holds half of a surrogate pair, which is not text"
    except Exception as error:  # Jinja and Python fail in many ways on extreme templates.
        problem = f"the chat template cannot be used: {type(error).__name__}: {error}"
    # The template chooses the words, so they are cut short and made valid UTF-8.
    return RenderResult(False, field, problem[:1000].encode(errors="replace").decode()), b""


def _restrict_process() -> None:
    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_CORE):
        resource.setrlimit(limit, (0, 0))
    if sys.platform == "linux":  # macOS does not enforce this limit.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    # A service manager may signal every process at once, while the scheduler has chats to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _restrict_process()
    with suppress(EOFError, ConnectionError):  # The scheduler has gone.
        setup = RendererSetup(*unpack(connection.recv_bytes())[0])
        of_model = TemplateCache(setup)

        @lru_cache(_MAX_CACHED_VOCABULARIES)
        def of_adapter(special: tuple[str, ...], markup: tuple[str, ...]) -> TemplateCache:
            return TemplateCache(setup._replace(special=[*special], markup=[*markup]))

        while True:
            fields, data = unpack(connection.recv_bytes())
            job, chat = RenderJob(*fields), pb.Chat.FromString(data)
            # SIGPROF ends the process even in the middle of a call into C.
            signal.setitimer(signal.ITIMER_PROF, job.max_cpu_seconds)
            templates = of_model
            if job.special is not None and job.markup is not None:
                templates = of_adapter(tuple(job.special), tuple(job.markup))
            result, text = _answer(templates, job, chat)
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send_bytes(pack(result, text))


if __name__ == "__main__":
    main()
