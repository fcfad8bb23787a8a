"""Templates run in processes of their own, within limits, and a bad one harms only its own chat."""

import hashlib
import json
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from octavo_api.errors import OctavoError
from octavo_api.runtime.process import StartupError
from scheduler_service.adapter import Adapter
from scheduler_service.model import chat_renderer, renderer_pool
from scheduler_service.model.chat_renderer import ChatRenderer
from scheduler_service.model.renderer_protocol import RendererSetup
from tests.scheduler_service.model.chat_styles import STYLES, as_proto, said, tool
from tests.support.reply_templates import TEMPLATES

SETUP = RendererSetup({"eos_token": "</s>"}, ["</s>"], [], "", False)
TEXT = "{{ messages[0].content }}"
ENDLESS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def renderer():
    return ChatRenderer(SETUP, f"base {TEXT}", None)


def render(renderer, template=None, tools=(), cancelled=None, **special_tokens):
    adapter = template and Adapter("", Path(), 0, 0, 0, {"default": template}, special_tokens)
    chat = as_proto([said("user", "Q")], tools)
    return renderer.render(chat, adapter, cancelled or threading.Event()).text


def nested(depth, width):
    return json.loads("[" * depth + ",".join("0" * width) + "]" * depth)


def test_an_adapters_template_and_special_tokens_replace_the_models(renderer):
    assert render(renderer, TEXT + "{{ eos_token }}") == "Q</s>"
    assert render(renderer, TEXT + "{{ eos_token }}", eos_token="<end>") == "Q<end>"
    assert render(renderer) == "base Q"


@pytest.mark.parametrize(
    ("template", "name"),
    [(TEXT, "hermes"), (TEMPLATES["glm45"], "glm45"), ("{{ tools }}", ""), ("{% if %}", "")],
    ids=["no tools", "known", "unknown", "broken"],
)
def test_an_adapters_format_of_calls_is_found_once(renderer, template, name):
    adapter = Adapter("", Path(), 0, 0, 0, {"default": template}, {})
    assert renderer.known_call_format(adapter) is None
    assert renderer.call_format(adapter) == renderer.known_call_format(adapter) == name


def test_the_operators_template_replaces_only_an_adapters_copy_of_the_models():
    renderer = ChatRenderer(SETUP, f"base {TEXT}", f"mended {TEXT}")
    assert render(renderer, f"base {TEXT}") == "mended Q"
    assert render(renderer, f"own {TEXT}") == "own Q"


def test_an_adapter_can_bring_a_template_to_a_model_that_has_none():
    renderer = ChatRenderer(SETUP, None, None)
    assert render(renderer, TEXT) == "Q"
    with pytest.raises(OctavoError, match="has no chat template"):
        render(renderer)


def test_an_operators_template_that_does_not_compile_stops_start_up():
    with pytest.raises(StartupError, match=r"--chat-template: .* line 2"):
        ChatRenderer(SETUP, None, "a\n{% if %}")


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        (ENDLESS, "limit of 0.3 CPU seconds"),
        ("{{ 9 ** (9 ** 9) }}", "limit of 0.3 CPU seconds"),
        ("{{ ('a' * 10 ** 9) | length }}", "limit of 384 MiB"),
        ("{% for i in range(99999) %}{{ 'a' * 9999 }}{% endfor %}", "writes more than the limit"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "RecursionError"),
        ("{% if %}", "error on line 1"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ dict.update(messages[0], role='system') }}", "no attribute 'update'"),
        ("{% include 'other.jinja' %}", "no loader"),
        (TEXT + "{{ '\\ud800' }}", "surrogate"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_template_fails_its_own_chat_only(renderer, monkeypatch, template, problem):
    monkeypatch.setattr(chat_renderer, "MAX_ADAPTER_CPU_SECONDS", 0.3)
    with pytest.raises(OctavoError, match=problem) as caught:
        render(renderer, template)
    assert caught.value.field == "prompt.chat"
    assert render(renderer) == "base Q"


@pytest.mark.parametrize(
    ("depth", "problem"),
    [(190, "nested more than 128 levels"), (120, "writes more than the limit")],
)
def test_tools_that_indentation_would_blow_up_are_refused(renderer, depth, problem):
    tools = [tool(parameters={"enum": nested(depth, 15_000)})]
    with pytest.raises(OctavoError, match=problem):
        render(renderer, STYLES["single calls"], tools)


def test_indented_json_is_limited_even_if_the_template_gathers_it_first(renderer):
    template = "{% set all = tools | map('tojson', indent=4) | list %}{{ tools }}" + TEXT
    with pytest.raises(OctavoError, match="writes more than the limit"):
        render(renderer, template, [tool(parameters=nested(100, 100))] * 100)


def test_an_abandoned_chat_has_its_process_ended():
    before = set(psutil.Process().children())
    renderer, cancelled = ChatRenderer(SETUP, TEXT, None), threading.Event()
    renderer.warm_up()
    (process,) = set(psutil.Process().children()) - before
    cancelled.set()
    with pytest.raises(CancelledError):
        render(renderer, ENDLESS, cancelled=cancelled)
    assert not process.is_running()


def test_a_short_chat_keeps_its_warm_process_while_a_long_one_renders():
    before = set(psutil.Process().children())
    renderer, cancelled = ChatRenderer(SETUP, TEXT, None), threading.Event()
    renderer.warm_up()
    (warm,) = set(psutil.Process().children()) - before
    cancelled.set()
    with pytest.raises(CancelledError):
        render(renderer, ENDLESS, [tool(description="a" * 40_000)], cancelled)
    assert render(renderer) == "Q"
    assert set(psutil.Process().children()) - before == {warm}


def test_a_burst_of_quick_chats_waits_for_the_warm_process(monkeypatch):
    renderer = ChatRenderer(SETUP, TEXT, None)
    renderer.warm_up()
    before = set(psutil.Process().children())
    monkeypatch.setattr(renderer_pool, "_WAIT_FOR_IDLE_SECONDS", 60)
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(render, [renderer] * 32)) == {"Q"}
    assert set(psutil.Process().children()) <= before


def test_a_chat_that_expects_another_template_is_refused(renderer):
    def render_expecting(template):
        digest = hashlib.sha256(template.encode()).digest()
        chat = as_proto([said("user", "Q")], template_sha256=digest)
        return renderer.render(chat, None, threading.Event()).text

    assert render_expecting(renderer.source()) == "base Q"
    with pytest.raises(OctavoError, match="another one now"):
        render_expecting(TEXT)


def test_a_process_gets_no_secrets_is_reused_and_is_replaced_if_it_dies(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    before = set(psutil.Process().children())
    renderer = ChatRenderer(SETUP, TEXT, None)
    assert render(renderer) == render(renderer) == "Q"
    (process,) = set(psutil.Process().children()) - before
    assert "HF_TOKEN" not in process.environ()
    process.kill()
    process.wait()
    assert render(renderer) == "Q"
