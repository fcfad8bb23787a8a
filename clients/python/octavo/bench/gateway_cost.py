"""Measures the gateway's CPU time for each token that it streams, by protocol."""

import asyncio
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
from rich.table import Table
from tokenizers import Tokenizer, models, pre_tokenizers

from octavo.io.terminal import PlainConsole
from octavo.launcher import LocalServer
from octavo_api.runtime.bench_arguments import read_arguments

MAX_RATIO = 1.3
_NUM_STREAMS, _NUM_TOKENS, _NUM_ROUNDS = 32, 500, 5
_BASELINE = "chat"
_MESSAGES = [{"role": "user", "content": "w1 w2 w3"}]
# Each protocol has a route, and its own names for the messages and for the number of tokens.
_PROTOCOLS = {
    "chat": ("/v1/chat/completions", "messages", "max_tokens"),
    "responses": ("/v1/responses", "input", "max_output_tokens"),
    "messages": ("/v1/messages", "messages", "max_tokens"),
}
_VOCAB_SIZE = 256
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": _VOCAB_SIZE,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 2 * _NUM_TOKENS,
}
_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


class Cost(NamedTuple):
    """The medians of the rounds."""

    protocol: str
    cpu_us_per_token: float
    # A gateway that falls behind sends several tokens in one event, which makes each cheaper.
    events_per_token: float
    ratio_to_chat: float


def _save_model(folder: Path) -> None:
    """Saves a model whose every token is a word, and whose steps take next to no time."""
    words = {f"w{index}": index for index in range(_VOCAB_SIZE)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    own = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    (folder / "config.json").write_text(json.dumps(_CONFIG))


async def _stream_round(url: str, protocol: str) -> int:
    """Runs all the streams at once, and returns how many events they had."""
    route, messages_field, length_field = _PROTOCOLS[protocol]
    body = {messages_field: _MESSAGES, length_field: _NUM_TOKENS}
    body |= {"stream": True, "ignore_eos": True, "temperature": 0}

    async def stream(session: aiohttp.ClientSession) -> int:
        async with session.post(url + route, json=body, raise_for_status=True) as response:
            return (await response.read()).count(b"\n\n")

    async with aiohttp.ClientSession() as session:
        return sum(await asyncio.gather(*(stream(session) for _ in range(_NUM_STREAMS))))


def _measure(server: LocalServer, protocols: list[str]) -> list[Cost]:
    assert server.gateway and server.url
    gateway, num_tokens = psutil.Process(server.gateway.process.pid), _NUM_STREAMS * _NUM_TOKENS
    costs: dict[str, list[float]] = {protocol: [] for protocol in protocols}
    rates: dict[str, list[float]] = {protocol: [] for protocol in protocols}
    # The protocols take turns, so that a change in the machine's load affects them alike.
    for protocol in protocols * _NUM_ROUNDS:
        before = sum(gateway.cpu_times()[:2])
        rates[protocol].append(asyncio.run(_stream_round(server.url, protocol)) / num_tokens)
        costs[protocol].append(1e6 * (sum(gateway.cpu_times()[:2]) - before) / num_tokens)
    cost = {protocol: statistics.median(own) for protocol, own in costs.items()}
    return [
        Cost(it, cost[it], statistics.median(rates[it]), cost[it] / cost[_BASELINE])
        for it in protocols
    ]


def main() -> None:
    names, as_json = read_arguments(_PROTOCOLS)
    # The model is too small to gain from torch's threads, which would spin on the gateway's core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder:
        _save_model(Path(folder))
        own = {"random_weights": True, "device": "cpu", "adapters": False, "kv_blocks": 4096}
        with LocalServer(folder, gateway=True, **own) as server:
            costs = _measure(server, list(dict.fromkeys([_BASELINE, *names])))
    if as_json:
        print(json.dumps([it._asdict() for it in costs], indent=2))
    else:
        table = Table("Protocol", "CPU us a token", "Events a token", "Against chat", box=None)
        for protocol, microseconds, events, ratio in costs:
            table.add_row(protocol, f"{microseconds:.1f}", f"{events:.2f}", f"{ratio:.2f}")
        PlainConsole().print(table)
    if slow := [it.protocol for it in costs if it.ratio_to_chat > MAX_RATIO]:
        sys.exit(f"These cost over {MAX_RATIO} times as much as chat: {', '.join(slow)}")


if __name__ == "__main__":
    main()
