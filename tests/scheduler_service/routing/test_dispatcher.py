"""What the dispatcher refuses before it chooses a worker."""

from array import array

import grpc
import pytest

from octavo_api.errors import OctavoError
from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1.worker_pb2 import AdapterCapacity, GetInfoResponse
from scheduler_service.admission.engine_request import EngineRequest
from scheduler_service.batching.sequence import Sequence
from scheduler_service.model.model_info import ModelInfo
from scheduler_service.routing.dispatcher import Dispatcher
from tests.scheduler_service.peft.cache_simulation import make_adapter


@pytest.mark.parametrize("tier", ["num_host_pages", "num_device_pages"])
def test_an_adapter_that_a_smaller_worker_cannot_hold_is_refused(tier):
    settings, roomy = SchedulerSettings(), {"num_host_pages": 4, "num_device_pages": 4}
    model_info = ModelInfo(settings)
    model_info.measure(
        [GetInfoResponse(adapters=AdapterCapacity(**own)) for own in (roomy, roomy | {tier: 3})]
    )
    engine_request = EngineRequest(
        Sequence(array("i", [5]), 1, 2, adapter=make_adapter("a", 4)), None, 0
    )
    assert engine_request.adapter_fits(AdapterCapacity(**roomy))
    dispatcher = Dispatcher(model_info, settings, "cache-aware", unavailable=None)
    with pytest.raises(OctavoError, match="4 pages do not fit every worker") as refusal:
        dispatcher.submit(None, engine_request)
    assert (refusal.value.code, refusal.value.field) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "lora")
