"""The model, and the costly requests that one tenant sends to the benchmark's own server."""

import asyncio
import base64
import io
import json
import math
import random
import shutil
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
from huggingface_hub import snapshot_download
from PIL import Image

from octavo_api.media.image_files import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from octavo_api.settings.core import GatewaySettings

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HEADER_SECONDS = 5
_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# In that model's vocabulary, this token is 64 spaces.
_SPACES_TOKEN = 40686
# Like Llama 3's, it indents each tool, which multiplies the size of a nested one.
_TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}:
{%- if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content or [] %}
{%- if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}
{%- endfor %}{% endif %}<end_of_utterance>
{%- endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"""
# These leave room for the rest of a request under the limits on a body, a prompt and a schema.
_BODY_BYTES = GatewaySettings().max_http_body_bytes - 1000
_TEXT_CHARS = (1 << 20) - 1000

# It is given a session and the server's URL, and returns how it ended.
Call = Callable[[aiohttp.ClientSession, str], Awaitable[str]]


class Load(NamedTuple):
    """Calls that start together, or `spacing_seconds` apart."""

    calls: list[Call]
    spacing_seconds: float = 0


def save_model(folder: Path) -> None:
    """Saves SmolVLM's tokenizer and image settings, with layers so small that steps are brief."""
    source = Path(snapshot_download(_MODEL, allow_patterns=["*.json"]))
    for file in source.glob("*.json"):
        if file.name != "chat_template.json":
            shutil.copyfile(file, folder / file.name)
    config = json.loads((source / "config.json").read_text())
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config["vision_config"] |= sizes | {"num_attention_heads": 1}
    config["text_config"] |= sizes | {"num_attention_heads": 1, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat.jinja").write_text(_TEMPLATE.lstrip())


def chat(content: Any = "hi", **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields


def schema_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _post(route: str, body: dict[str, Any], patience_seconds: float | None = None) -> Call:
    data = json.dumps(body, separators=(",", ":")).encode()

    async def call(session: aiohttp.ClientSession, url: str) -> str:
        try:
            async with (
                asyncio.timeout(patience_seconds),
                session.post(url + route, data=io.BytesIO(data)) as response,
            ):
                await response.read()
                return str(response.status)
        except TimeoutError:
            return "abandoned"

    return call


async def _send_half_a_header(session: aiohttp.ClientSession, url: str) -> str:
    reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port)
    try:
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: local")
        await asyncio.wait_for(reader.read(), 3 * HEADER_SECONDS)
    except TimeoutError:
        return "left open"
    finally:
        writer.close()
    return "closed"


def _tool(parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def _nested_tools(depth: int, num_bytes: int) -> Load:
    nested: list[Any] = [0] * (num_bytes // 2 - depth)
    for _ in range(depth - 1):
        nested = [nested]
    return Load([_post(CHAT, chat(tools=[_tool({"default": nested})]))] * 4)


def _images(mode: str, width: int, height: int) -> Load:
    calls = []
    for index in range(4):
        image = Image.new(mode, (width, height))
        # Equal files would share their cached tokens, and only one would be decoded.
        image.putpixel((index, 0), 1)
        image.save(file := io.BytesIO(), "PNG", compress_level=1)
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        calls.append(_post(CHAT, chat([{"type": "image_url", "image_url": {"url": url}}])))
    return Load(calls)


def _white_space() -> Load:
    fields = {"logit_bias": {_SPACES_TOKEN: 100}, "temperature": 0, "stream": True}
    return Load([_post(CHAT, chat(tools=[_tool({})], max_tokens=8000, **fields))])


def _abandoned_enums() -> Load:
    def body(seed: int) -> dict[str, Any]:
        text = random.Random(seed).randbytes(_TEXT_CHARS // 20 * 8).hex()
        values = [text[start : start + 16] for start in range(0, len(text), 16)]
        return chat(response_format=schema_format({"enum": values}))

    return Load([_post(CHAT, body(seed), 0.25) for seed in range(36)], spacing_seconds=0.25)


def _words(num_chars: int) -> str:
    return random.Random(0).randbytes(num_chars // 2).hex(" ", 3)[:num_chars]


def _completions(count: int, prompt: Any, **fields: Any) -> Load:
    return Load([_post(COMPLETIONS, {"prompt": prompt, "max_tokens": 1} | fields)] * count)


def _short_strings() -> Load:
    strings = ["ab"] * (_BODY_BYTES // 5)
    bodies = [
        chat(metadata=strings),
        chat(tools=[_tool({"enum": strings})], tool_choice="required"),
    ]
    return Load([_post(CHAT, body) for body in bodies] * 2)


LOADS: dict[str, Callable[[], Load]] = {
    "none": lambda: Load([]),
    "4 tools of 30 KB, 190 deep": partial(_nested_tools, 190, 30_000),
    "4 tools of 1 MiB, 120 deep": partial(_nested_tools, 120, _TEXT_CHARS),
    "4 images one pixel high": partial(_images, "1", MAX_IMAGE_PIXELS, 1),
    "4 widest images": partial(_images, "L", MAX_IMAGE_SIDE, MAX_IMAGE_PIXELS // MAX_IMAGE_SIDE),
    "4 largest RGBA images": partial(_images, "RGBA", *[math.isqrt(MAX_IMAGE_PIXELS)] * 2),
    "8,000 white-space tokens with a tool": _white_space,
    "36 abandoned enums of 1 MiB": _abandoned_enums,
    "4 batches of 7 prompts of 1 MiB": lambda: _completions(4, [_words(1 << 20)] * 7),
    "5 prompts of 419 KB with n=128": lambda: _completions(5, _words(419_000), n=128),
    "1,000 half-sent headers": lambda: Load([_send_half_a_header] * 1000),
    "4 bodies of 8 MiB of short strings": _short_strings,
    "4 bodies of 8 MiB of token ids": lambda: _completions(4, [1] * (_BODY_BYTES // 2)),
    # Each prompt is short enough to be sent on, and is then refused by the scheduler.
    "4 batches of 8 MiB of token ids": lambda: _completions(4, [[1] * (_BODY_BYTES // 1000)] * 498),
}
