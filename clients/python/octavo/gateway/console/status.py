"""Serves /v1/status: a scheduler's workers, and running totals from which a caller makes rates."""

import asyncio
import time
from collections import defaultdict

from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from octavo.gateway.operations.context import Services
from octavo.gateway.operations.schemas import Json
from octavo.io.proto_json import to_json_value

_COUNTERS = {
    "octavo_prompt_tokens_total": "prompt_tokens",
    "octavo_cached_tokens_total": "cached_tokens",
}
_HISTOGRAMS = {
    "octavo_first_token_seconds_bucket": "first_token_seconds",
    "octavo_per_token_seconds_bucket": "per_token_seconds",
}
_OUTCOMES = "octavo_requests_total"
_METRICS = (*_COUNTERS, *_HISTOGRAMS, _OUTCOMES)


async def get_status(request: web.Request, services: Services) -> web.Response:
    scheduler = services.scheduler
    status, metrics = await asyncio.gather(scheduler.status(), scheduler.metrics(_METRICS))
    return web.json_response({"time": time.time(), **to_json_value(status), **_totals(metrics)})


def _totals(metrics: str) -> Json:
    totals: Json = dict.fromkeys(_COUNTERS.values(), 0)
    totals |= {name: defaultdict(int) for name in ("requests", *_HISTOGRAMS.values())}
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            count = int(sample.value)
            if sample.name in _COUNTERS:
                totals[_COUNTERS[sample.name]] += count
            elif sample.name in _HISTOGRAMS:
                totals[_HISTOGRAMS[sample.name]][sample.labels["le"]] += count
            elif sample.name == _OUTCOMES:
                totals["requests"][sample.labels["outcome"]] += count
    return totals
