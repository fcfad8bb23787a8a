"""Carries an Executor's requests to a server, and their responses to its request table."""

import importlib
import secrets
from collections.abc import Sequence

import grpc

from octavo.client.sync_client import Client
from octavo.client.transport.multiplex_call import PendingLogits
from octavo.client.transport.threaded_call import ThreadedMultiplexCall
from octavo.executor.config import ExecutorConfig
from octavo.executor.encoding import encode
from octavo.executor.errors import ExecutorError
from octavo.executor.post_processors import Job, PostProcessors
from octavo.executor.request import Request
from octavo.executor.request_table import OpenRequest, RequestTable
from octavo.executor.result import Response
from octavo.executor.result_builder import ResultBuilder
from octavo.executor.tensors import lora_files
from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.multiplex import OutgoingItem, read_columns
from octavo_api.wire.resume import has_logits


class Session:
    """An Executor's connection to its server.

    It is a separate object so that its threads do not keep an abandoned Executor alive.
    """

    def __init__(self, client: Client, config: ExecutorConfig, tenant: str) -> None:
        self.info = client.model_info()
        self.request_table = RequestTable(config.max_queue_size)
        # A tenant's open requests need distinct names, and it may have other Executors.
        self.name_prefix = f"{secrets.token_hex(8)}-"
        self._client = client
        self._config = config
        self._tenant = tenant
        self._post_processors = PostProcessors(config, lambda items: self._call.post(items))
        self._call: ThreadedMultiplexCall = ThreadedMultiplexCall(*client.connection())
        self._call.listen(self._receive, self.request_table.fail)

    def enqueue(self, requests: Sequence[Request]) -> list[int]:
        """Sends the requests, and returns their ids. If this raises, none was sent."""
        self.request_table.require_room(len(requests))
        prepared = [self._prepare(request) for request in requests]
        refusals = self._add_adapters(requests)
        ids = self.request_table.open([entry for _, entry in prepared])
        starts: list[OutgoingItem] = []
        for request_id, (message, entry), refusal in zip(ids, prepared, refusals, strict=True):
            if refusal:
                self.request_table.deliver(
                    [Response.from_error(request_id, refusal, entry.client_id)]
                )
            else:
                message.request_id = f"{self.name_prefix}{request_id}"
                starts.append(pb.TaggedRequest(tag=request_id, request=message))
        self._call.post(starts)
        return ids

    def cancel(self, request_id: int) -> None:
        if self.request_table.is_open(request_id):
            self._call.post([int(request_id)])

    def close(self) -> None:
        self.request_table.fail(
            OctavoError(grpc.StatusCode.CANCELLED, "the executor was shut down")
        )
        self._call.close()
        self._post_processors.close()

    def _prepare(self, request: Request) -> tuple[GenerateRequest, OpenRequest]:
        message = encode(request, self._config, self.info, self._tenant)
        if (name := request.logits_post_processor_name) is not None:
            if name in self._post_processors:
                message.logits_callback = True
            elif name in self.info.logits_processors:
                message.logits_processor_name = name
            else:
                problem = f"{name!r} is neither in the ExecutorConfig nor on the server"
                raise ExecutorError.invalid("logits_post_processor_name", problem)
        if has_logits(message):
            # Import torch now. It takes seconds, which later would delay other responses or use up
            # a callback's time limit.
            importlib.import_module("torch")
        result_builder = ResultBuilder(request, message, self.info)
        return message, OpenRequest(result_builder, request.client_id, name)

    def _add_adapters(self, requests: Sequence[Request]) -> list[OctavoError | None]:
        """Uploads the requests' weights, and returns each request's refusal, if any.

        Files inside a request are registered in the background, so the next request could not
        rely on them and send the task id alone.
        """
        refusals: dict[int, OctavoError] = {}
        loras = {id(request.lora_config): request.lora_config for request in requests}
        for key, lora in loras.items():
            if lora and lora.weights is not None:
                try:
                    self._client.add_adapter(lora.task_id, lora_files(lora), sender=self._tenant)
                except OctavoError as error:
                    refusals[key] = error
        return [refusals.get(id(request.lora_config)) for request in requests]

    def _receive(self, message: pb.MultiplexResponse) -> None:
        responses, jobs = [], []
        for tagged in message.responses:
            entry = self.request_table.mark_started(tagged.tag)
            if entry and tagged.HasField("callback"):
                pending = PendingLogits(tagged.tag, tagged.callback)
                jobs.append(Job(entry.post_processor_name or "", pending, entry.client_id))
            elif entry:
                responses += self._responses(tagged, entry)
        rows = dict(read_columns(message.token_columns))
        for (tag, row), entry in zip(rows.items(), self.request_table.find(rows), strict=True):
            if entry and (result := entry.result_builder.add_tokens(row[0])):
                responses.append(Response(tag, result, entry.client_id))
        self._post_processors.submit(jobs)
        if responses:
            self.request_table.deliver(responses)

    def _responses(self, tagged: pb.TaggedResponse, entry: OpenRequest) -> list[Response]:
        if tagged.HasField("error"):
            error = OctavoError.from_proto(tagged.error)
        else:
            try:
                results = entry.result_builder.add(tagged.response)
                return [Response(tagged.tag, result, entry.client_id) for result in results]
            except MemoryError as cause:
                self.cancel(tagged.tag)
                message = f"the result does not fit in memory: {cause}"
                error = OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        return [Response.from_error(tagged.tag, error, entry.client_id)]
