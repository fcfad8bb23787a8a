"""Serves POST /v1/responses and /v1/responses/input_tokens."""

import asyncio
import json
import time
from contextlib import suppress

from aiohttp import web
from pydantic_core import from_json, to_json

from octavo.gateway.backend.exchange import ChoiceDelta, Exchange
from octavo.gateway.backend.response_store import StoredResponse
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.blocks import Block, BlockOperation
from octavo.gateway.operations.context import Call
from octavo.gateway.operations.conversation import count_prompt_tokens, join_assistant_turns
from octavo.gateway.operations.operation import encode_named_event
from octavo.gateway.operations.schemas import Json
from octavo.gateway.protocols.responses import body as bodies
from octavo.gateway.protocols.responses.body import Callee, ResponsesBody, Toolbox
from octavo.gateway.protocols.responses.stored import failure
from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb

# A background response is renewed this often, which also shows whether it was cancelled.
_HEARTBEAT_SECONDS = 0.5
# It counts as failed if its gateway has not renewed it for this long.
_LOST_SECONDS = 60
# An item's id is a prefix, its response's random part, and its index in this many hex digits.
_INDEX_DIGITS = 8
# For each type of item, these are the prefix of its id and the name of its streamed text.
_ITEM_TYPES = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}
_FINISH_STATUSES = {"length": "incomplete", "abort": "cancelled"}


class Responses(BlockOperation):
    schema, id_prefix = ResponsesBody, "resp_"

    def __init__(self, body: ResponsesBody, model: ServedModel) -> None:
        super().__init__(body, model)
        _check(body)
        self.params |= {"prompt": "input", "max_tokens": "max_output_tokens"}
        if (wanted := body.text.format).type != "text":
            self.request.guide.json_schema = json.dumps(wanted.definition)
            self.params["guide"] = "text.format"
        toolbox = Toolbox(body)
        self.set_conversation(bodies.conversation_without_messages(body, toolbox.tools), body)
        self.ignored_fields += toolbox.ignored_fields
        self.is_background = body.background
        self.request.output.acknowledge |= body.background
        self._callees = toolbox.callees
        self._instructions, self._previous_id = body.instructions, body.previous_response_id
        self._input = list(bodies.read_input(body))
        # These are the messages without the instructions, which a later response does not inherit.
        self._history: pb.Chat | None = None
        self._is_stored = body.store
        fixed = {"id": self.id, "object": "response", "created_at": int(time.time())}
        self._fixed_json = to_json(fixed | {"model": self.model_name} | bodies.echoed_fields(body))
        self._whole = self._delta_format = b""
        self._num_events = 0

    async def fill_in(self) -> None:
        await super().fill_in()
        sampling = self.request.sampling
        used = to_json({"temperature": sampling.temperature, "top_p": sampling.top_p})
        self._fixed_json = b"%s,%s" % (self._fixed_json[:-1], used[1:])

    async def prepare(self) -> list[pb.GenerateRequest]:
        if self._history is None:
            self._history = history = await self._read_history()
            # The images are stored with the history, since their URLs may not last.
            await self.fetch_images(history.messages)
            if self._instructions:
                self.add_messages([pb.ChatMessage(role="system", content=self._instructions)])
            self.add_messages(history.messages)
            # The stored messages are held twice, and the body had none of them.
            self.num_made_bytes = 2 * history.ByteSize()
        return await super().prepare()

    async def follow_up(self, exchange: Exchange) -> None:
        await asyncio.to_thread(self.read_whole, exchange.take())
        self._whole = await self._conclude(exchange)

    def whole(self, deltas: list[ChoiceDelta], exchange: Exchange) -> bytes:
        return self._whole

    async def start_in_background(self) -> bytes:
        started = StoredResponse(self._response({}), running_until=time.time() + _LOST_SECONDS)
        if not await self.services.responses.put(self.tenant, self.id, started):
            raise ApiError.invalid("background", "the response exceeds stored_response_bytes")
        return started.body

    async def finish_in_background(self, exchange: Exchange) -> None:
        store = self.services.responses
        while not (exchange.has_ended or exchange.error):
            with suppress(TimeoutError, OctavoError):
                await asyncio.wait_for(exchange.wait_until_ended(), _HEARTBEAT_SECONDS)
            with suppress(ApiError):
                if not await store.renew(self.tenant, self.id, time.time() + _LOST_SECONDS):
                    return
        if exchange.error:
            raise ApiError.from_grpc(exchange.error, self.params)
        await self.follow_up(exchange)
        if not self._is_stored:
            raise ApiError(500, "the response could not be stored")

    async def fail_in_background(self, error: ApiError) -> None:
        with suppress(ApiError):
            failed = StoredResponse(self._response(failure(error.message)))
            await self.services.responses.put(self.tenant, self.id, failed, if_running=True)

    def first_events(self, exchange: Exchange) -> bytes:
        response = self._response({})
        return b"".join(self._response_event(it, response) for it in ("created", "in_progress"))

    def start_events(self, block: Block) -> bytes:
        item = self._item(block, is_new=True)
        place, name = _place(block, item), _ITEM_TYPES[item["type"]][1]
        # Deltas are most of a stream, so all but their number and text is encoded once.
        self._delta_format = (
            b'event: response.%s.delta\ndata: {"type":"response.%s.delta",%s,'
            b'"sequence_number":%%d,"delta":%%s}\n\n'
        ) % (name.encode(), name.encode(), to_json(place | _logprobs(block))[1:-1])
        if item["type"] == "custom_tool_call":
            # Its input is known only once the JSON around it is whole.
            self._delta_format = b""
        data = self._event("output_item.added", {"output_index": block.index, "item": item})
        if block.kind != "call":
            data += self._event("content_part.added", place | {"part": _part(block, "")})
        return data

    def delta_events(self, block: Block, text: str) -> bytes:
        if not self._delta_format:
            return b""
        return self._delta_format % (self._next_number(), to_json(text))

    def end_events(self, block: Block) -> bytes:
        item = self._item(block)
        place, name = _place(block, item), _ITEM_TYPES[item["type"]][1]
        if item["type"] == "custom_tool_call":
            data = self._event(f"{name}.delta", place | {"delta": item["input"]})
            data += self._event(f"{name}.done", place | {"input": item["input"]})
        elif item["type"] == "function_call":
            data = self._event(
                f"{name}.done", place | {it: item[it] for it in ("name", "arguments")}
            )
        else:
            (part,) = item["content"]
            data = self._event(f"{name}.done", place | _logprobs(block) | {"text": part["text"]})
            data += self._event("content_part.done", place | {"part": part})
        return data + self._event("output_item.done", {"output_index": block.index, "item": item})

    async def last_events(self, exchange: Exchange) -> bytes:
        name = "incomplete" if self.finish_reason in _FINISH_STATUSES else "completed"
        return self._response_event(name, await self._conclude(exchange))

    def error_events(self, error: ApiError) -> bytes:
        self._is_stored = False
        return self._response_event("failed", self._response(failure(error.message)))

    async def _read_history(self) -> pb.Chat:
        """Returns the previous response's messages, followed by those of the input."""
        history, store = pb.Chat(), self.services.responses
        if self._previous_id:
            param = "previous_response_id"
            if not (previous := await store.get(self.tenant, self._previous_id)):
                problem = f"{param}: no stored response has the id {self._previous_id!r}"
                raise ApiError(400, problem, param, "previous_response_not_found")
            if not previous.history:
                raise ApiError.invalid(param, "that response is in progress, or did not finish")
            history.ParseFromString(previous.history)
        items: dict[str, Json] = {}
        messages, room = [], self.services.settings.max_http_body_bytes
        for message in self._input:
            if isinstance(message, str):
                item_id = message
                if item_id not in items:
                    items |= await self._items_beside(item_id)
                message = bodies.read_output_item(items[item_id])
                if (room := room - message.ByteSize()) < 0:
                    raise ApiError(413, "input: its references exceed max_http_body_bytes", "input")
            messages.append(message)
        self._input.clear()
        history.messages.extend(join_assistant_turns(messages))
        return history

    async def _items_beside(self, item_id: str) -> dict[str, Json]:
        """Returns all the output of the stored response that has this item, by the items' ids."""
        response_id = self.id_prefix + item_id.partition("_")[2][:-_INDEX_DIGITS]
        # One request may refer to thousands of responses, so other requests get a turn each time.
        await asyncio.sleep(0)
        stored = await self.services.responses.get(self.tenant, response_id)
        items = {item["id"]: item for item in from_json(stored.body)["output"]} if stored else {}
        if item_id not in items:
            raise ApiError(404, f"input: no stored item has the id {item_id!r}", "input")
        return items

    async def _conclude(self, exchange: Exchange) -> bytes:
        """Stores the finished response and then returns it, as the next turn may come at once."""
        output, usage = list(map(self._item, self.blocks)), self.usage(exchange)
        is_cut = self.finish_reason == "length"
        fields = {
            "status": _FINISH_STATUSES.get(self.finish_reason, "completed"),
            "completed_at": int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "usage": {
                "input_tokens": usage.num_prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.num_cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.num_output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.plan.num_reasoning_tokens},
                "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
            },
        }
        response = self._response(fields)
        if self._is_stored and not await self._store(response, output):
            self._is_stored = False
            response = self._response(fields)
        return response

    async def _store(self, response: bytes, output: list[Json]) -> bool:
        """Returns whether the response was stored. If it was not, the client still gets it."""
        assert self._history is not None
        turn = join_assistant_turns(map(bodies.read_output_item, output))
        self._history.messages.extend(turn)
        stored = StoredResponse(response, self._history.SerializeToString())
        with suppress(ApiError):
            return await self.services.responses.put(
                self.tenant, self.id, stored, if_running=self.is_background
            )
        return False

    def _response(self, fields: Json) -> bytes:
        """Encodes the response object. Without `fields`, it is one that has just started."""
        state = {"status": "in_progress", "store": self._is_stored, "output": []}
        state |= {"error": None, "incomplete_details": None, "usage": None, **fields}
        return b"%s,%s" % (self._fixed_json[:-1], to_json(state)[1:])

    def _item(self, block: Block, is_new: bool = False) -> Json:
        item: Json
        if block.kind == "call":
            callee = self._callees.get(block.name) or Callee(block.name, "", is_custom=False)
            item = {"type": "function_call", "arguments": block.text}
            if callee.is_custom:
                item = {"type": "custom_tool_call", "input": _custom_input(block.text)}
            item |= {"call_id": block.call_id, "name": callee.name}
            if callee.namespace:
                item["namespace"] = callee.namespace
        else:
            item = {"type": "message", "role": "assistant"}
            if block.kind == "reasoning":
                item = {"type": "reasoning", "summary": []}
            item["content"] = [] if is_new else [_part(block, block.text)]
        random_part = self.id.removeprefix(self.id_prefix)
        item["id"] = f"{_ITEM_TYPES[item['type']][0]}_{random_part}{block.index:0{_INDEX_DIGITS}x}"
        ended = "completed" if block.is_complete else "incomplete"
        item["status"] = "in_progress" if is_new else ended
        return item

    def _response_event(self, name: str, response: bytes) -> bytes:
        return b'%s,"response":%s}\n\n' % (self._event(name, {}).removesuffix(b"}\n\n"), response)

    def _event(self, name: str, fields: Json) -> bytes:
        head = {"type": f"response.{name}", "sequence_number": self._next_number()}
        return encode_named_event(head | fields)

    def _next_number(self) -> int:
        self._num_events += 1
        return self._num_events - 1


async def count_input_tokens(call: Call) -> web.Response:
    count = await count_prompt_tokens(Responses, call)
    return web.json_response({"object": "response.input_tokens", "input_tokens": count})


def _check(body: ResponsesBody) -> None:
    if body.background and (body.stream or not body.store):
        raise ApiError.invalid("background", "needs store, and cannot be streamed")
    if "message.output_text.logprobs" in body.include:
        raise ApiError.invalid("include", "only /v1/chat/completions gives log-probabilities")
    wanted = body.text.format
    if (wanted.type == "json_schema") != ("definition" in wanted.model_fields_set):
        raise ApiError.invalid("text.format.schema", "goes with the type json_schema")


def _place(block: Block, item: Json) -> Json:
    """Returns the fields with which an event says what it belongs to."""
    place = {"item_id": item["id"], "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}


def _custom_input(arguments: str) -> str:
    """Returns the text that a custom tool's call holds, even if the call was cut short."""
    with suppress(ValueError):
        match from_json(arguments, allow_partial="trailing-strings"):
            case {bodies.CUSTOM_PARAMETER: str(text)}:
                return text
    return arguments
