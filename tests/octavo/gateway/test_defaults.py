"""Where a request's sampling settings come from when it gives none."""

import json

import pytest

from octavo.gateway.backend.defaults import RequestDefaults
from octavo_api.settings.core import GatewaySettings, SettingsError, gather, select
from octavo_api.v1.request_pb2 import GenerateRequest

AUTHORS = {"do_sample": True, "temperature": 0.6, "top_k": 20, "max_new_tokens": 100}


def defaults(config=AUTHORS, **flags):
    return RequestDefaults.of(select(GatewaySettings, gather(flags, {}, None)), json.dumps(config))


def test_each_layer_beats_those_before_it():
    request = GenerateRequest(sampling={"min_p": 0.3})
    overrides = {"top_k": 5, "top_p": 0.5, "min_p": 0.1}
    defaults(override_generation_config=overrides).apply(request, {"min_p"})
    sampling = {"temperature": 0.6, "top_k": 5, "top_p": 0.5, "min_p": 0.3}
    assert request == GenerateRequest(sampling=sampling, max_tokens=100, clamp_max_tokens=True)


def test_the_models_defaults_can_be_dropped_or_replaced(tmp_path):
    assert defaults(generation_config="none").sampling == {}
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5, "bos_token_id": 1}', "utf-16")
    assert defaults(generation_config=str(tmp_path)).sampling == {"top_p": 0.5}


def test_only_an_operators_max_new_tokens_limits_a_request():
    for flags, expected in [({}, 500), ({"override_generation_config": {"max_new_tokens": 7}}, 7)]:
        defaults(**flags).apply(request := GenerateRequest(max_tokens=500), ())
        assert request.max_tokens == expected


def test_a_model_that_asks_not_to_sample_is_greedy():
    assert defaults({"do_sample": False, "temperature": 0.6}).sampling == {"temperature": 0}


def test_a_models_bad_value_is_left_out_and_reported():
    read = defaults({"top_p": 0, "top_k": 40.0, "temperature": "hot", "min_p": None})
    assert read.sampling == {"top_k": 40}
    assert read.problems == ["temperature cannot be 'hot'", "top_p cannot be 0"]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ({"override_generation_config": {"max_tokens": 5}}, "not max_tokens"),
        ({"override_generation_config": '{"top_p": NaN}'}, "top_p cannot be nan"),
        ({"default_chat_template_kwargs": "{thinking: false}"}, "is not valid JSON"),
        ({"default_chat_template_kwargs": "[]"}, "must be a JSON object"),
        ({"generation_config": "vllm"}, "must be auto, none"),
    ],
)
def test_an_operators_bad_value_stops_start_up(flags, problem):
    with pytest.raises(SettingsError, match=problem):
        defaults(**flags)
