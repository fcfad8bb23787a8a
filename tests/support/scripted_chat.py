"""A chat model that says what a test asks for, behind two gateways."""

import json
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.collector import Collector
from tests.support.programs import OCTAVO, Program, start_scheduler
from tests.support.rig import RiggedServer, RiggedWorker
from tests.support.scripted import scripted_model

PARIS, OSLO = {"city": "Paris"}, {"city": "Oslo }", "days": [1, {"a": '"'}]}


def _call(arguments, key="arguments"):
    return json.dumps({"name": "weather", key: arguments})


SCRIPTS = {
    "plain": "Hello there, café. The end.",
    "hermes": f"Let me look.\n<tool_call>\n{_call(PARIS)}\n</tool_call>\n"
    f"<tool_call>{_call(OSLO)}</tool_call>",
    "llama": f"{_call(PARIS, 'parameters')}; {_call(OSLO, 'parameters')}",
    "json": '{"name": "Ada", "age": 36}',
    "spelt": "<think>\nA < b, so.\n</think>\n\nIt is b.",
}
# These two are special tokens here, as in some real vocabularies.
THOUGHT = ("<think>", "Hm, well.", "</think>", "Surely not.")
_END = "<|end|>"
_TEMPLATE = """
{%- for tool in tools or [] %}[tool {{ tool.function.name }}]{% endfor %}
{%- for message in messages %}[{{ message.role }}]{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}
{%- if message.tool_call_id %}({{ message.tool_call_id }}){% endif %}
{%- if not loop.last or add_generation_prompt %}|{% endif %}{% endfor %}
{%- set asked = {"Paris and Oslo?": "hermes", "Who is Ada?": "json"}.get(messages[-1].content) %}
{%- set cue = cue or asked or "plain" %}
{%- if add_generation_prompt %}{{ '<think>' if opens else '<|' ~ cue ~ '|>' }}
{%- endif %}"""

MAX_REQUESTS, MAX_BODY_BYTES = 4, 64 << 10
_STRICT_FLAGS = (
    *("--allowed-origin", "HTTPS://App.example:443/", "--allowed-host", "*.llm.example"),
    *("--tool-call-format", "llama", "--reasoning-format", "none"),
    *("--max-http-requests", MAX_REQUESTS, "--max-http-body-bytes", MAX_BODY_BYTES),
    *("--http-keep-alive-seconds", 0.05, "--http-stall-seconds", 2, "--health-stall-seconds", 0.2),
)


def _cut(text, used):
    """Into pieces that no other script has, since a token has one successor. Tags get split."""
    pieces, piece = [], ""
    for char in text:
        piece += char
        if len(piece) > 2 and piece not in used:
            used.add(piece)
            pieces.append(piece)
            piece = ""
    pieces[-1] += piece
    used.add(pieces[-1])
    return pieces


def save_scripted_chat(folder, texts=SCRIPTS, hidden_size=144):
    """Returns the model and its tokenizer. Prompts are encoded byte by byte."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    used = set()
    scripts = [[f"<|{cue}|>", *_cut(text, used), _END] for cue, text in texts.items()]
    scripts.append(["<|special|>", *THOUGHT, _END])
    special = [_END, "<think>", "</think>", *(script[0] for script in scripts)]
    scripts = [
        [piece if piece in special else spell.pre_tokenize_str(piece)[0][0] for piece in script]
        for script in scripts
    ]
    pieces = [*sorted(spell.alphabet()), *(piece for script in scripts for piece in script)]
    ids = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    backend = Tokenizer(models.BPE(ids, []))
    backend.pre_tokenizer, backend.decoder = spell, decoders.ByteLevel()
    backend.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END)
    tokenizer.chat_template = "{{ raise_exception('--chat-template replaces this') }}"
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(ids), "hidden_size": hidden_size, "num_hidden_layers": 1}
    model = scripted_model(
        [[ids[piece] for piece in script] for script in scripts],
        len(ids),
        eos_token_id=ids[_END],
        max_position_embeddings=4096,
        **sizes,
    )
    model.save_pretrained(folder)
    return model, tokenizer


@dataclass
class Stage:
    rig: RiggedServer
    model: object
    tokenizer: object
    url: str  # of a gateway with the default limits
    strict_url: str  # of one with small limits, for Llama's calls and no reasoning
    gateway: Program
    scheduler: Program
    collector: Collector


@contextmanager
def start_stage(folder):
    model, tokenizer = save_scripted_chat(folder / "model")
    (folder / "chat.jinja").write_text(_TEMPLATE.lstrip(), "utf-8-sig", newline="\r\n")
    with ExitStack() as stack:
        collector = stack.enter_context(Collector())
        logs = ("--log-requests", "--log-format", "json")
        # Only requests that bring a sampled traceparent are traced.
        tracing = stack.enter_context(ExitStack())
        tracing.enter_context(collector.environment(OTEL_TRACES_SAMPLER="parentbased_always_off"))
        worker = stack.enter_context(RiggedWorker(folder / "model", kv_blocks=8192))
        flags = ("--served-model-name", "actor", "--chat-template", folder / "chat.jinja")
        flags += ("--state-dir", folder / "state", "--metrics-port", 0, *logs)
        scheduler = stack.enter_context(start_scheduler(worker.wait_until_ready(), *flags))
        address = scheduler.wait_until_ready()
        command = (*OCTAVO, "gateway", "--server", address, "--http-port", 0)
        gateway = stack.enter_context(Program(*command, *logs))
        tracing.close()
        strict = stack.enter_context(Program(*command, *_STRICT_FLAGS))
        urls = gateway.wait_until_ready(), strict.wait_until_ready()
        yield Stage(
            RiggedServer(worker, address), model, tokenizer, *urls, gateway, scheduler, collector
        )
