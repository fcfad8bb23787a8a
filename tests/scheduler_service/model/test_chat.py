"""Tools reach the model, whatever its template can and cannot do."""

import json

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from octavo_api.v1 import request_pb2 as pb
from scheduler_service.model.chat_template import ChatTemplate

TURNS = """{% for m in messages %}GUARD[{{ m.role }}]{{ m.content }}\
{% for call in m.tool_calls %}({{ call.id }}){% endfor %}{% endfor %}"""
LISTING = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
QUESTION = pb.ChatMessage(role="user", content="Q")
TOOL = json.dumps({"type": "function", "function": {"name": "clock"}})


def render(template, refused="false", messages=(QUESTION,)):
    guard = f"{{% if {refused} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
    wrapper = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    chat = pb.Chat(messages=messages, tools=[TOOL])
    return ChatTemplate(wrapper, template.replace("GUARD", guard)).render(chat)


@pytest.mark.parametrize(
    ("template", "refused", "role"),
    [
        (TURNS, "false", "system"),
        (TURNS, "'tools' in m", "system"),
        (TURNS, "m.role == 'system'", "user"),
    ],
)
def test_tools_that_a_template_would_drop_are_described(template, refused, role):
    text = render(template, refused)
    assert text.startswith(f"[{role}]You can call") and TOOL in text and text.endswith("Q")


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("false", "[assistant]A(1)(2)[tool]two[tool]one"),
        ("m.tool_calls | length > 1", "[assistant]A(1)[tool]one[assistant](2)[tool]two"),
    ],
)
def test_parallel_calls_are_parted_only_for_a_template_that_needs_it(refused, expected):
    calls = [pb.ToolCall(id=call_id, name="clock") for call_id in "12"]
    messages = [
        QUESTION,
        pb.ChatMessage(role="assistant", content="A", tool_calls=calls),
        pb.ChatMessage(role="tool", content="two", tool_call_id="2"),
        pb.ChatMessage(role="tool", content="one", tool_call_id="1"),
        QUESTION,
    ]
    assert render(LISTING + TURNS, refused, messages) == f"clock[user]Q{expected}[user]Q"
