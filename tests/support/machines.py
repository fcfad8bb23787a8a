"""Running a state machine until its traffic has caused all that it should."""

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

_MAX_ROUNDS = 8


def run_machine(factory, events, expected, num_examples, num_steps, is_hunting=False):
    """The machines count what happens in `events`. A hunt draws new examples each time.

    Even under one seed, runs differ, so a rare event may take another round.
    """
    options = settings(
        max_examples=num_examples,
        stateful_step_count=num_steps,
        # Shrinking a seed gives another example, not a smaller one.
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    for number in range(_MAX_ROUNDS):
        run_state_machine_as_test(
            factory if is_hunting else seed(number)(factory), settings=options
        )
        if not (missing := expected - set(+events)):
            return
    raise AssertionError(f"the traffic never caused {missing}")
