"""What is settled before any rank loads a weight."""

import pytest

from gpu_worker.batch.groups import DraftKv, group_layers
from gpu_worker.batch.layout import at_most_cost
from gpu_worker.distributed.place import find_place
from gpu_worker.distributed.shard import Shard
from gpu_worker.loading.config import Config
from gpu_worker.models.registry import read_spec
from gpu_worker.speculation.methods import check_speculation
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings, select
from tests.support.checkpoints import TINY

TORCHRUN = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "WORLD_SIZE": "4", "RANK": "3"}


def spec_of(**overrides):
    return read_spec(Config(TINY | {"model_type": "llama"} | overrides))[1]


def device_of(**values):
    return find_place(values).device_index(select(WorkerSettings, values))


def test_each_of_a_launchers_workers_has_consecutive_gpus():
    values = {"tp": 2, "pp": 2, "workers": 2, "device": "cuda:1"}
    indices = [device_of(**values, device_offset=w, rank=r) for w in range(2) for r in range(4)]
    assert indices == list(range(1, 9))
    assert device_of(tp=2, workers=2, device_ids="7,5,3,1", device_offset=1, rank=1) == 1
    assert device_of(device_ids="3") == 3


def test_under_torchrun_devices_are_counted_on_each_machine(monkeypatch):
    for name, value in (TORCHRUN | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    assert (device_of(tp=2, pp=2), device_of(tp=2, pp=2, device_ids="4,6")) == (1, 6)
    with pytest.raises(StartupError, match="WORLD_SIZE is 4, and --tp times --pp is 2"):
        find_place({"tp": 2})


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"pp": 2, "device_ids": "0"}, "names 1 GPUs, for 2 ranks"),
        ({"pp": 2, "device_ids": "1,1"}, "the same GPU"),
        ({"device": "cpu", "device_ids": "0"}, "cannot be used with --device cpu"),
    ],
)
def test_settings_that_cannot_work_are_refused(values, problem):
    with pytest.raises(StartupError, match=problem):
        find_place(values)


@pytest.mark.parametrize(
    ("shard", "overrides", "problem"),
    [
        (Shard(pp=3), {}, "--pp 3 exceeds the model's 2 layers"),
        (Shard(tp=4), {}, "--tp 4 does not divide the model's 6 attention heads"),
        (Shard(tp=2), {"intermediate_size": 81}, "81 MLP channels"),
        (Shard(tp=2), {"num_key_value_heads": 3}, "3 KV heads"),
    ],
)
def test_sizes_that_do_not_divide_are_refused(shard, overrides, problem):
    with pytest.raises(StartupError, match=problem):
        spec_of(**overrides).check_split(shard)


@pytest.mark.parametrize("method", ["lookahead", "draft-model", "medusa", "eagle"])
def test_pipeline_stages_refuse_every_drafter_but_ngram(method):
    with pytest.raises(StartupError, match=f"--speculation {method} cannot be used with --pp"):
        check_speculation(WorkerSettings(speculation=method, pp=2))


def test_every_rank_pays_for_the_whole_of_a_draft_models_kv():
    (plain,) = group_layers(WorkerSettings(), spec_of(), 64, 4)
    groups = group_layers(WorkerSettings(), spec_of(), 64, 4, DraftKv(num_values=10))
    (own,) = at_most_cost(groups, Shard(tp=2), 2)
    assert own.block_bytes == plain.block_bytes // 2 + 10 * plain.tokens_per_block * 4


def test_a_block_costs_what_the_fullest_rank_holds_of_it():
    (whole,) = groups = group_layers(WorkerSettings(), spec_of(num_hidden_layers=5), 64, 4)
    (own,) = at_most_cost(groups, Shard(tp=2, pp=2), 5)
    assert own.block_bytes == whole.block_bytes * 3 // 5 // 2
