import pytest

from scheduler_service.peft.cache.cache import AdapterCache
from tests.scheduler_service.batching.simulation import Simulation
from tests.scheduler_service.batching.test_planner import each_policy, tokens
from tests.scheduler_service.peft.cache_simulation import make_adapter


@each_policy
@pytest.mark.parametrize("tokens_per_block", [16, 4])
def test_adopted_sequences_give_their_undisturbed_output(policy, tokens_per_block):
    simulation = Simulation(policy=policy, max_batch_size=4, cache=AdapterCache(2, 2, 2))
    requests = [
        simulation.add(tokens(40, 0), 12, adapter=make_adapter("a")),
        simulation.add(tokens(20, 1), 12, beam_widths=(2,)),
        simulation.add(tokens(300, 2), 4),
        simulation.add(tokens(40, 3), 4, adapter=make_adapter("b")),
    ]
    simulation.run_until(lambda: len(requests[0].output) >= 2)
    assert simulation.worker.in_flight
    simulation.fail_over(tokens_per_block)
    simulation.finish()
    assert all(request.outputs == request.all_expected for request in requests)


def test_an_adopted_sequence_goes_ahead_of_those_that_have_not_started():
    old, new = Simulation(max_batch_size=1), Simulation()
    begun, unbegun = (old.add(tokens(4, seed), 8).sequence for seed in range(2))
    old.advance()
    queued = new.add(tokens(4, 2), 8).sequence
    for sequence in (unbegun, begun):
        new.planner.queues.adopt(sequence)
    assert new.planner.queues.waiting == [begun, unbegun, queued]


def test_an_adopted_sequence_that_is_held_is_parked_until_its_release():
    old, new = Simulation(), Simulation()
    sequence = old.add(tokens(4, 0), 8).sequence
    old.advance()
    old.planner.queues.hold(sequence)
    new.planner.queues.adopt(sequence)
    assert new.planner.queues.parked == {sequence} and not new.planner.plan()
    new.planner.queues.release(sequence)
    assert new.planner.plan().scheduled_tokens == {sequence: 5}
