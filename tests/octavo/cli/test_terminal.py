"""What a model, a tenant or a server wrote cannot control the terminal that shows it."""

import os
import pty
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest

from octavo_api.runtime.terminal import escape_controls
from octavo_api.v1 import adapter_pb2, executor_pb2, executor_pb2_grpc, kv_pb2, response_pb2
from tests.support.programs import OCTAVO, clean_environment, run_octavo

# It would set the window's title, clear the screen, and write over the line.
TEXT = "a\x1b]0;title\x07\x9b2J\rb"
SHOWN = r"a\x1b]0;title\x07\x9b2J\rb"


class Scheduler(executor_pb2_grpc.ExecutorServicer):
    def GetModelInfo(self, request, context):
        return executor_pb2.GetModelInfoResponse(
            model=TEXT, has_chat_template=True, max_model_len=64
        )

    def Tokenize(self, request, context):
        return executor_pb2.TokenizeResponse(token_ids=[1])

    def GenerateStream(self, request, context):
        if request.lora.name:
            context.abort(grpc.StatusCode.NOT_FOUND, TEXT)
        for piece in TEXT[:2], TEXT[2:]:
            yield response_pb2.GenerateResponse(outputs=[{"text": piece}])

    def GetStatus(self, request, context):
        worker = {"address": "w:1", "is_live": True, "device_name": TEXT, "problem": TEXT}
        worker["adapter_cache"] = {"num_held": 1}
        return executor_pb2.GetStatusResponse(workers=[worker])

    def ListAdapters(self, request, context):
        residency = [{"state": adapter_pb2.TASK_STATE_ACTIVE}]
        adapter = {"name": TEXT, "tenants": [TEXT], "residency": residency}
        return adapter_pb2.ListAdaptersResponse(adapters=[adapter])

    def AddAdapter(self, requests, context):
        list(requests)
        return adapter_pb2.AddAdapterResponse(adapter={"tenants": [TEXT]})

    def WatchKvEvents(self, request, context):
        yield kv_pb2.KvEventBatch(worker=TEXT, is_closed=True)


@pytest.fixture(scope="module")
def address():
    server = grpc.server(ThreadPoolExecutor(2))
    executor_pb2_grpc.add_ExecutorServicer_to_server(Scheduler(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(None)


def on_a_terminal(*arguments, num_shown):
    """Returns the command's output, up to its end or to that many escaped texts."""
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*OCTAVO, *arguments],
        stdin=subprocess.PIPE,
        stdout=theirs,
        stderr=theirs,
        env=clean_environment(TERM="xterm", COLUMNS="200"),
    ) as process:
        os.close(theirs)
        process.stdin.write(b"Hello\n")
        process.stdin.close()
        output = b""
        with suppress(OSError):  # Linux reports the end of the output as an error.
            while output.count(SHOWN.encode()) < num_shown and (data := os.read(ours, 4096)):
                output += data
        process.kill()
    os.close(ours)
    return output.decode()


@pytest.mark.parametrize(
    ("command", "num_shown"),
    [
        ("generate Hello", 1),
        ("generate Hello --adapter unknown", 1),
        ("chat", 2),
        ("status", 3),
        ("status --watch", 3),
        ("adapter list", 2),
        ("adapter add name {folder}", 1),
        ("events", 1),
    ],
)
def test_control_characters_are_shown_and_not_obeyed(address, tmp_path, command, num_shown):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").write_text("weights")
    command = command.format(folder=tmp_path)
    output = on_a_terminal(*command.split(), "--server", address, num_shown=num_shown)
    assert output.count(SHOWN) >= num_shown, output
    assert not re.search("\x1b]|\x07|\x9b|\rb", output)


def test_a_pipe_gets_the_models_exact_text(address):
    # Reading in text mode turns the carriage return into a newline.
    expected = TEXT.replace("\r", "\n") + "\n"
    assert run_octavo("generate", "Hello", "--server", address).stdout == expected


def test_ordinary_text_is_left_alone():
    text = "Tab\tand line\n\\x1b é 👩\u200d💻 \u200fשם"
    assert escape_controls(text) == text
    assert "".join(map(escape_controls, ["one\r\ntwo\r", "\nthree"])) == "one\ntwo\nthree"
    assert escape_controls("\u202egpj.exe\x7f") == r"\u202egpj.exe\x7f"
