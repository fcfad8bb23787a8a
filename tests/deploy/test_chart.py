"""The Helm chart. With etcd and kube-apiserver on the PATH, a real API server checks it too."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from octavo.cli.main import app
from octavo_api.settings.core import gather
from octavo_api.v1.executor_pb2 import WorkerStatus
from scheduler_service.telemetry.metrics import Metrics
from tests.support.programs import Program, free_port, skip_outside_ci
from tests.support.serving import wait_for

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/octavo"
PATH = os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]])
CASES = {
    "open, on CPUs": "allowUnauthenticated=true,worker.gpus=0",
    "everything": "secrets.apiKeys=keys,secrets.tls=tls,secrets.huggingFace=hub,"
    "secrets.redis=redis,secrets.internal=own,worker.autoscaling.enabled=true,"
    "worker.cache.existingClaim=models,scheduler.store.existingClaim=store,drainSeconds=7.5,"
    "worker.settings.kv_host_bytes=40000000000,worker.settings.cuda_graphs=false,"
    "scheduler.settings.served_model_name={a,b},gateway.settings.resume_seconds=5,"
    "secrets.responses=responses",
}
each_case = pytest.mark.parametrize("values", CASES.values(), ids=CASES)


def helm(*arguments, check=True):
    if not (program := shutil.which("helm", path=PATH)):
        skip_outside_ci("needs helm, which `make helm` obtains")
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def render(values):
    return list(filter(None, yaml.safe_load_all(helm("template", CHART, "--set", values).stdout)))


@each_case
def test_the_commands_take_every_argument_and_variable(values):
    helm("lint", "--strict", CHART, "--set", values)
    pods = [it["spec"]["template"]["spec"] for it in render(values) if it["kind"] == "Deployment"]
    ours = {c["name"]: (pod, c) for pod in pods for c in pod["containers"] if c["name"] != "redis"}
    assert sorted(ours) == ["gateway", "scheduler", "worker"]
    for name, (pod, container) in ours.items():
        command = get_command(app).commands[name]
        command.make_context(name, container["args"][1:])
        variables = {it["name"]: it.get("value", "text") for it in container["env"]}
        assert len(variables) == len(container["env"])
        assert gather({}, variables, None).keys() <= {
            parameter.name for parameter in command.params
        }
        assert {"startupProbe", "livenessProbe", "readinessProbe"} <= container.keys()
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        assert mounts.keys() == {volume["name"] for volume in pod["volumes"]}
        files = [Path(value) for value in variables.values() if value.startswith("/")]
        assert files and all(str(file.parent) in mounts.values() for file in files)
        assert pod["terminationGracePeriodSeconds"] > float(variables["OCTAVO_DRAIN_SECONDS"]) + 5


def pod_of(role, values=""):
    pods = [
        it["spec"]["template"]["spec"]
        for it in render(f"allowUnauthenticated=true,{values}".rstrip(","))
        if it["kind"] == "Deployment"
    ]
    return next(pod for pod in pods if pod["containers"][0]["name"] == role)


@pytest.mark.parametrize("role", ["gateway", "scheduler", "worker"])
def test_memory_is_limited_to_the_request_unless_a_limit_is_given(role):
    def memory(values):
        resources = pod_of(role, values)["containers"][0]["resources"]
        assert resources["limits"].get("nvidia.com/gpu") == (1 if role == "worker" else None)
        return resources["requests"]["memory"], resources["limits"]["memory"]

    request, limit = memory("")
    assert limit == request
    assert memory(f"{role}.resources.requests.memory=99Gi") == ("99Gi", "99Gi")
    assert memory(f"{role}.resources.limits.memory=99Gi") == (request, "99Gi")


@pytest.mark.parametrize("is_shared", [True, False])
def test_gateways_share_responses_in_a_bounded_redis_unless_they_are_told_not_to(is_shared):
    values = "" if is_shared else "gateway.settings.response_store=memory"
    (container,) = pod_of("gateway", values)["containers"]
    variables = {it["name"]: it.get("value") for it in container["env"]}
    objects = render(f"allowUnauthenticated=true,{values}".rstrip(","))
    own = {it["kind"]: it for it in objects if it["metadata"]["name"].endswith("-responses")}
    assert ("OCTAVO_REDIS" in variables) == bool(own) == is_shared
    if is_shared:
        assert variables["OCTAVO_RESPONSE_STORE"] == "redis"
        assert variables["OCTAVO_REDIS"].endswith(f"@{own['Service']['metadata']['name']}:6379")
        assert (
            "--maxmemory" in own["Deployment"]["spec"]["template"]["spec"]["containers"][0]["args"]
        )


def test_a_worker_has_shared_memory_for_nccl():
    pod = pod_of("worker")
    mounts = {it["mountPath"]: it["name"] for it in pod["containers"][0]["volumeMounts"]}
    (volume,) = (it for it in pod["volumes"] if it["name"] == mounts["/dev/shm"])
    assert volume["emptyDir"] == {"medium": "Memory", "sizeLimit": "2Gi"}


def test_the_autoscaler_follows_a_metric_that_exists():
    (scaler,) = (it for it in render(CASES["everything"]) if "Autoscaler" in it["kind"])
    name = scaler["spec"]["metrics"][0]["external"]["metric"]["name"]
    assert f"\n{name}{{" in Metrics(lambda: [WorkerStatus(address="a:1", is_live=True)]).text()


def test_it_is_not_open_by_default():
    assert "set secrets.apiKeys" in helm("template", CHART, check=False).stderr


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Helm's flags for an API server with no nodes."""
    etcd, api_server = (shutil.which(name, path=PATH) for name in ("etcd", "kube-apiserver"))
    if not (etcd and api_server):
        pytest.skip("needs etcd and kube-apiserver")
    folder = tmp_path_factory.mktemp("cluster")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    store, peer, port = free_port(), free_port(), free_port()
    with ExitStack() as stack:
        urls = {"listen-client": store, "advertise-client": store, "listen-peer": peer}
        flags = [f"--{name}-urls=http://127.0.0.1:{number}" for name, number in urls.items()]
        stack.enter_context(Program(etcd, f"--data-dir={folder / 'etcd'}", *flags))
        flags = [
            f"--etcd-servers=http://127.0.0.1:{store}",
            *("--bind-address=127.0.0.1", f"--secure-port={port}", f"--cert-dir={folder}"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            f"--token-auth-file={folder / 'tokens'}",
            "--service-account-issuer=test",
            f"--service-account-key-file={folder / 'key'}",
            f"--service-account-signing-key-file={folder / 'key'}",
            "--service-cluster-ip-range=10.0.0.0/24",
        ]
        stack.enter_context(Program(api_server, *flags))
        (folder / "config").touch()
        access = (f"--kubeconfig={folder / 'config'}", "--kube-token=token")
        access += (f"--kube-apiserver=https://127.0.0.1:{port}", "--kube-insecure-skip-tls-verify")
        wait_for(lambda: not helm("list", *access, check=False).returncode, "the API server")
        yield access


@each_case
def test_an_api_server_takes_it_and_an_upgrade_keeps_its_secret(cluster, values):
    name = f"release-{len(values)}"
    manifests = []
    for verb in ("install", "upgrade"):
        result = helm(verb, name, CHART, "--set", values, "--namespace=default", *cluster)
        assert "warning" not in result.stderr.lower()
        manifests.append(helm("get", "manifest", name, "--namespace=default", *cluster).stdout)
    assert manifests[0] == manifests[1] and "kind: Deployment" in manifests[0]


@pytest.mark.parametrize(
    ("values", "tp"),
    [
        ("worker.gpus=1", []),
        ("worker.gpus=8", ["8"]),
        ("worker.gpus=8,worker.settings.pp=2", ["4"]),
        ("worker.gpus=8,worker.settings.tp=2", ["2"]),
    ],
)
def test_a_worker_uses_all_of_its_gpus(values, tp):
    (container,) = pod_of("worker", values)["containers"]
    assert [it["value"] for it in container["env"] if it["name"] == "OCTAVO_TP"] == tp


@pytest.mark.parametrize("role", ["gateway", "scheduler", "worker"])
def test_a_pod_takes_extra_variables_and_volumes_and_a_runtime_class(role):
    values = [
        "runtimeClassName=nvidia",
        *("extraEnv[0].name=HTTPS_PROXY", "extraEnv[0].value=http://proxy:3128"),
        *("extraVolumes[0].name=prompts", "extraVolumes[0].configMap.name=system"),
        *("extraVolumeMounts[0].name=prompts", "extraVolumeMounts[0].mountPath=/prompts"),
    ]
    pod = pod_of(role, ",".join(f"{role}.{it}" for it in values))
    (container,) = pod["containers"]
    assert pod["runtimeClassName"] == "nvidia"
    assert {"name": "HTTPS_PROXY", "value": "http://proxy:3128"} in container["env"]
    assert {"name": "prompts", "mountPath": "/prompts"} in container["volumeMounts"]
    assert {"name": "prompts", "configMap": {"name": "system"}} in pod["volumes"]
