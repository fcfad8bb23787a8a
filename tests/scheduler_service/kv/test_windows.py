"""Which of a sliding window's blocks stay cached while long prompts pass through its pool."""

from octavo_api.settings.kv import KvCacheSettings
from octavo_api.v1.kv_pb2 import CacheGroup
from scheduler_service.kv.manager import KvManager
from tests.scheduler_service.batching.simulation import Simulation
from tests.scheduler_service.kv.test_snapshots import BLOCK, run, tokens


def alternating():
    groups = [CacheGroup(window_tokens=32, num_blocks=48), CacheGroup(num_blocks=512)]
    return Simulation(kv=KvManager(b"root", BLOCK, groups, KvCacheSettings()), max_batch_tokens=128)


def test_each_conversation_finds_its_last_window():
    simulation, prompts = alternating(), [tokens(800, seed) for seed in range(5)]
    outputs = [run(simulation, prompt, 70)[1] for prompt in prompts]
    assert run(simulation, [*prompts[0], *outputs[0], *tokens(20, 9)])[0] >= 864
    # A template that drops the reasoning also drops the prompt's last few tokens.
    assert run(simulation, [*prompts[1][:-5], *tokens(50, 9)])[0] >= 784


def test_the_window_at_a_fork_outlasts_the_long_prompts_after_it():
    simulation, shared = alternating(), tokens(320, 0)
    hits = [run(simulation, [*shared, *tokens(900, seed)])[0] for seed in range(1, 5)]
    assert hits == [0, 0, 320, 320]
