"""Metrics, the dashboard, traces and logs."""

import json
import re
from pathlib import Path

import pytest

from octavo import Client
from tests.support.adapters import save_peft
from tests.support.http import fetch, metric, samples
from tests.support.programs import OCTAVO, Program
from tests.support.serving import wait_for, wait_until_idle

ROOT = Path(__file__).parents[3]
SECRET = "my secret prompt " * 4


@pytest.fixture(scope="module")
def adapter(stage, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_peft(folder, stage.model, target_modules=["q_proj"])
    with Client(stage.rig.address) as client:
        client.add_adapter("first", folder)
        yield folder
        client.remove_adapter("first")


def complete(client, **options):
    options = {"model": "actor", "prompt": SECRET, "max_tokens": 4} | options
    return client.completions.create(extra_body={"ignore_eos": True}, **options)


def series(url):
    return {(s.name, *sorted(s.labels.items())) for s in samples(url)}


def test_every_metric_and_label_of_the_dashboard_and_the_docs_exists(stage, client):
    complete(client)
    labels = {}
    for sample in samples(stage.url):
        labels.setdefault(sample.name, set()).update(sample.labels)
    panels = json.loads((ROOT / "deploy" / "grafana.json").read_text())["panels"]
    targets = [target for panel in panels for target in panel["targets"]]
    assert len(targets) > 20
    for target in targets:
        names = re.findall(r"\boctavo_\w+", target["expr"])
        assert names and set(names) <= labels.keys(), target
        grouped = " ".join(re.findall(r"by \((.*?)\)", target["expr"]))
        used = re.findall(r"\w+", grouped) + re.findall(r"(\w+)(?:=|!=|=~)\"", target["expr"])
        used += re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
        # Prometheus adds the job.
        assert all(set(used) - {"job"} <= labels[name] for name in names), target
    docs = "".join((ROOT / "docs" / name).read_text() for name in ("monitoring.md", "migrating.md"))
    documented = set(re.findall(r"`(octavo_(?!api)\w+)`", docs))
    ours = {re.sub(r"_(bucket|count|sum)$", "", name) for name in labels if "_process_" not in name}
    assert documented == ours


def test_metrics_count_what_happened(stage, client, adapter):
    wait_until_idle(stage.rig.address)
    before = samples(stage.url)
    tenant = {"X-Octavo-Tenant": "counted"}
    answers = [complete(client, model="first", extra_headers=tenant) for _ in range(2)]
    wait_until_idle(stage.rig.address)
    after = samples(stage.url)

    def growth(name):
        return sum(s.value for s in after if s.name == name) - sum(
            s.value for s in before if s.name == name
        )

    num_cached = [answer.usage.prompt_tokens_details.cached_tokens for answer in answers]
    assert num_cached == [0, len(SECRET) - 1]
    assert growth("octavo_cached_tokens_total") == sum(num_cached)
    assert growth("octavo_prompt_tokens_total") == 2 * len(SECRET)
    assert growth("octavo_output_tokens_total") == 8
    for name in ("queue", "first_token", "per_token", "request"):
        assert growth(f"octavo_{name}_seconds_count") == 2
        assert 0 <= growth(f"octavo_{name}_seconds_sum") <= growth("octavo_request_seconds_sum")
    assert metric(stage.url, "octavo_adapters_resident", tier="device") == 1
    assert metric(stage.url, "octavo_adapter_loads_total", tier="device") == 1
    assert metric(stage.url, "octavo_kv_blocks") == 8192


def test_a_thousand_adapters_are_listed_and_add_only_usage_series_once_used(stage, client, adapter):
    def visit(name):
        complete(client, model=name, extra_headers={"X-Octavo-Tenant": name})
        assert client.models.retrieve(name).parent == "actor"
        assert fetch(stage.url, f"/{name}")[0] == 404

    visit("first")
    client.models.list()
    series(stage.url)
    before, names = series(stage.url), [f"many-{index}" for index in range(1000)]
    with Client(stage.rig.address) as control:
        for name in names:
            control.add_adapter(name, adapter)
    for name in names[::100]:
        visit(name)
    assert {"actor", "first", *names} <= {model.id for model in client.models.list()}
    added = series(stage.url) - before
    assert all(name.startswith("octavo_usage_") for name, *_ in added)
    assert len(added) == 4 * len(names[::100])


def test_the_scheduler_serves_its_metrics_alone(stage):
    url = re.search(r"http://[\d.:]+", stage.scheduler.output)[0]
    assert metric(url, "octavo_worker_up") == 1


def test_a_trace_runs_from_the_client_to_the_worker(stage, client):
    trace_id, client_span = "5a" * 16, "7b" * 8
    complete(client, extra_headers={"traceparent": f"00-{trace_id}-{client_span}-01"})

    def spans():
        own = {s.name: (role, s) for role, s in stage.collector.spans}
        return len(own) == 6 and own

    found = wait_for(spans, "every span")
    names = {span.span_id.hex(): name for name, (_, span) in found.items()}
    names[client_span] = "client"
    assert {n: (role, names[s.parent_span_id.hex()]) for n, (role, s) in found.items()} == {
        "POST /v1/completions": ("octavo-gateway", "client"),
        "scheduler.generate": ("octavo-scheduler", "POST /v1/completions"),
        "scheduler.queue": ("octavo-scheduler", "scheduler.generate"),
        "scheduler.prefill": ("octavo-scheduler", "scheduler.generate"),
        "scheduler.decode": ("octavo-scheduler", "scheduler.generate"),
        "worker.steps": ("octavo-worker", "scheduler.generate"),
    }
    for _, span in found.values():
        assert span.trace_id.hex() == trace_id and "secret" not in str(span)
        assert span.start_time_unix_nano <= span.end_time_unix_nano


def test_logs_have_ids_and_no_text(stage, client):
    answer = complete(client, extra_headers={"X-Request-Id": "from-a-proxy"})
    assert answer._request_id == "from-a-proxy"
    bad = {"prompt": SECRET, "structured_outputs": {"regex": f"({SECRET}"}}
    assert fetch(stage.url, "/v1/completions", bad)[0] == 400
    entries = []
    for program in (stage.gateway, stage.scheduler):
        program.wait_for_line(answer.id)
        lines = program.output.splitlines()
        assert "secret" not in program.output
        entries += [e for e in map(json.loads, lines) if e.get("request_id") == answer.id]
    of_gateway, of_scheduler = entries
    assert (of_gateway["http_request_id"], of_gateway["status"]) == ("from-a-proxy", 200)
    assert (of_scheduler["outcome"], of_scheduler["output_tokens"]) == ("length", 4)


def test_status_can_be_watched(stage, client, adapter):
    with Program(*OCTAVO, "status", "--watch", "--server", stage.rig.address) as program:
        program.wait_for_line("KV pools")
        with stage.rig.hold():
            stream = complete(client, model="first", stream=True)
            assert program.wait_for_line("first ").split()[0] == "active"
        list(stream)
        assert "1 open requests" in program.output and "of 8,192" in program.output
