"""Installs the agent frameworks in an environment of their own, and runs them against a gateway.

By default the gateway serves a scripted model, which answers each question in the same way.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
from contextlib import contextmanager
from pathlib import Path

from octavo.launcher import LocalServer
from tests.support.scripted_chat import save_scripted_chat

HERE = Path(__file__).parent
ADA = {"name": "Ada", "age": 36}
# The frameworks send nothing but their requests to the gateway.
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY": "False",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# Some frameworks get a structured answer as a call to a tool of their own.
SCRIPTS = {
    "puzzled": "I do not follow.",
    "report": "It is sunny in Paris.",
    "person": json.dumps(ADA),
    "fields": "<answer>Paris</answer>",
    "weather": call("weather", {"city": "Paris"}),
    **{name: call(name, ADA) for name in ("Person", "final_result", "json_tool_call")},
}
# The last token of the prompt chooses the script. The report needs the call and its result.
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for message in messages %}[{{ message.role }}]{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}{% endfor %}
{%- if add_generation_prompt %}[assistant]
{%- set last, names = messages[-1], (tools or []) | map(attribute="function.name") | list %}
{%- if last.role == "tool" and "sunny" in last.content and messages[-2].tool_calls %}<|report|>
{%- elif "capital of France" in last.content %}<|fields|>
{%- elif "weather" in names and last.role == "user" %}<|weather|>
{%- elif "Person" in names %}<|Person|>
{%- elif "final_result" in names %}<|final_result|>
{%- elif "json_tool_call" in names %}<|json_tool_call|>
{%- elif "Ada" in last.content %}<|person|>
{%- else %}<|puzzled|>{% endif %}{% endif %}"""


@contextmanager
def scripted_gateway(folder):
    save_scripted_chat(folder / "model", SCRIPTS, hidden_size=192)
    (folder / "chat.jinja").write_text(TEMPLATE.lstrip())
    own = {"chat_template": str(folder / "chat.jinja"), "device": "cpu", "kv_blocks": 1024}
    with LocalServer(folder / "model", gateway=True, served_model_name=["actor"], **own) as server:
        yield server.url


def install(folder):
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "-qr", HERE / "requirements.txt"], check=True)
    return python


def check(python, url, model, folder, arguments):
    environment = {name: os.environ[name] for name in ("PATH", "HOME")} | QUIET
    environment |= {"GATEWAY_URL": url, "GATEWAY_MODEL": model, "DSPY_CACHEDIR": str(folder)}
    key = os.environ.get("OCTAVO_API_KEY", "unused")
    environment |= {"OPENAI_API_KEY": key, "ANTHROPIC_API_KEY": key}
    # The project's own pytest settings and fixtures need packages that are not installed there.
    alone = ("--noconftest", "-c", os.devnull, "--rootdir", HERE, "-p", "no:cacheprovider")
    command = [python, "-m", "pytest", "-v", "--disable-warnings", *alone]
    command += [HERE / "frameworks.py", *arguments]
    return subprocess.run(command, env=environment).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--url", help="A gateway that is running, as http://HOST:PORT.")
    parser.add_argument("--model", default="actor", help="That gateway's model.")
    parser.add_argument("--venv", type=Path, default=Path(".tools/agents"))
    options, arguments = parser.parse_known_args()
    python = install(options.venv.absolute())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.url:
            return check(python, options.url, options.model, folder, arguments)
        with scripted_gateway(folder) as url:
            return check(python, url, options.model, folder, arguments)


if __name__ == "__main__":
    sys.exit(main())
