"""Chat templates of our own, each with the habits of a family of real ones, and chats for them."""

import json

from octavo_api.v1 import request_pb2 as pb

_LISTING = "{% for tool in tools or [] %}<tool>{{ tool | tojson }}</tool>{% endfor %}"
_CUE = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def _turns(body, before="", guard=""):
    loop = f"{guard}<|im_start|>{{{{ m.role }}}}\n{body}<|im_end|>\n"
    return f"{before}{{% for m in messages %}}{loop}{{% endfor %}}{_CUE}"


def _refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('not like that') }}}}{{% endif %}}"


_CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
_ONLY_CALLS = f"{{% if m.tool_calls %}}{_CALLS}{{% else %}}{{{{ m.content }}}}{{% endif %}}"

STYLES = {
    # It knows nothing of tools, and prints any role.
    "plain": _turns("{{ m.content }}"),
    # It takes everything, and wraps results in added tokens that are not special, as Qwen3's does.
    "whole": _turns(
        "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
        "{% else %}{% generation %}{{ m.content | trim }}{% endgeneration %}{% endif %}" + _CALLS,
        "{{ bos_token }}" + _LISTING,
    ),
    # It lists tools, but skips calls and results, as GLM-4-0414's does.
    "lists only": _turns("{{ m.content if m.role != 'tool' }}", _LISTING),
    # It has no system role and the sides must take turns, as in Gemma 2's.
    "alternating": _turns(
        "{{ m.content | trim }}",
        guard=_refusing("m.role != ['user', 'assistant'][loop.index0 % 2]"),
    ),
    # It takes one call a turn, drops the text beside it and indents tools, as Llama 3's does.
    "single calls": _turns(
        _ONLY_CALLS,
        "{% for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}",
        _refusing("m.tool_calls | length > 1"),
    ),
    # It insists on short ids and on turns, in which calls do not count, as Mistral's does.
    "short ids": _turns(
        _ONLY_CALLS
        + "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
        + _refusing("m.role == turn.last")
        + "{% set turn.last = m.role %}{% endif %}",
        "{% set turn = namespace(last='assistant') %}" + _LISTING,
        _refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
    ),
    # It reads every field of a tool and of a call, and only the first system message.
    "reads fields": _turns(
        "{{ m.content if loop.first or m.role != 'system' }}{% for c in m.tool_calls %}"
        "<call>{{ c.function.name }}{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}"
        "{% endfor %}</call>{% endfor %}",
        "{% for tool in tools or [] %}<tool>{{ tool.function.name + tool.function.description }}"
        "{% for name, schema in tool.function.parameters.properties.items() %}"
        "{{ name + schema.description }}{% endfor %}</tool>{% endfor %}",
    ),
    # It always loops over the tools, and adds arguments to a string.
    "needs strings": _turns(
        "{{ m.content }}{% for c in m.tool_calls %}"
        "{{ '<call>' + c.function.name + c.function.arguments }}{% endfor %}",
        _LISTING.replace(" or []", ""),
    ),
    # It shows a call's id in place of its name, as Kimi's does.
    "ids as names": _turns(
        "{{ m.tool_call_id }}{{ m.content }}{% for c in m.tool_calls %}"
        "<call>{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}",
        _LISTING,
    ),
    # It insists on a user's message, and on reasoning in each of the assistant's.
    "needs reasoning": _turns(
        "{{ m.content }}" + _CALLS,
        _refusing("not messages | selectattr('role', 'eq', 'user') | list") + _LISTING,
        _refusing("m.role == 'assistant' and m.reasoning_content is undefined"),
    ),
}


def tool(name="weather", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def said(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, arguments):
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": "weather", "arguments": arguments},
    }


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
WEATHER = tool(description="Tells <all> [of] the weather, café", parameters=CITY)


def as_proto(messages, tools=(), **fields):
    """Takes messages and tools as `apply_chat_template` does."""
    chat = pb.Chat(tools=map(json.dumps, tools or ()), **fields)
    for message in messages:
        own = chat.messages.add(**{key: message[key] for key in message.keys() - {"tool_calls"}})
        for it in message.get("tool_calls", ()):
            name, arguments = it["function"].values()
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            own.tool_calls.add(id=it["id"], name=name, arguments=text)
    return chat
