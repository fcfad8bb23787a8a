"""What a stream counts as, whatever happens to it and in whatever order schedulers report it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler_service.usage.accounting import (
    CHARS_PER_TOKEN,
    Attempt,
    Counts,
    Ending,
    count_stream,
)

PROMPT = 100


def attempt(ending, claimed, sent, num_cached=0):
    """Each character stands for a token."""
    masked = ({"0": "".join(it * CHARS_PER_TOKEN for it in ids)} for ids in (claimed, sent))
    return Attempt(ending, PROMPT, num_cached, len(claimed), len(sent), *masked)


@given(st.data(), st.lists(st.integers(0, 26), max_size=8))
def test_an_honest_stream_counts_once_through_any_losses_and_broken_connections(data, cuts):
    text, attempts, start = "abcdefghijklmnopqrstuvwxyz", [], 0
    for end in sorted(cuts):
        ending = data.draw(st.sampled_from([Ending.NONE, Ending.INTERRUPTED]))
        # A killed scheduler's last report may be behind what it sent.
        reported = data.draw(st.integers(start, end)) if ending == Ending.NONE else end
        if ending == Ending.INTERRUPTED or reported > start:
            attempts.append(attempt(ending, text[:start], text[:reported]))
            start = end
    attempts.append(attempt(Ending.FINISHED, text[:start], text, num_cached=96))
    counts = count_stream(data.draw(st.permutations(attempts)))
    assert counts == Counts(1, PROMPT, 96 if len(attempts) == 1 else 0, len(text))


@pytest.mark.parametrize(("again", "expected"), [("abcdef", 6), ("abcxef", 7)])
def test_tokens_that_were_lost_on_their_way_count_once_if_they_come_again(again, expected):
    attempts = [attempt(Ending.INTERRUPTED, "", "abcd"), attempt(Ending.FINISHED, "ab", again)]
    assert count_stream(attempts) == Counts(1, PROMPT, 0, expected)


@pytest.mark.parametrize("received", ["", "ab"])
def test_a_stream_whose_end_was_lost_counts_once(received):
    attempts = [attempt(Ending.FINISHED, "", "abcd"), attempt(Ending.FINISHED, received, "abcd")]
    assert count_stream(attempts) == Counts(1, PROMPT, 0, 4)


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([("xyz", "xyz1")], (2, 7)),  # It claims other tokens than were sent.
        ([("abcde", "abcde1")], (2, 9)),  # It claims more than were sent.
        ([("abc", "abc1"), ("abc", "abc2")], (2, 8)),  # It resumes twice from one place.
        ([("", "1234")], (1, 7)),  # It claims fewer, and pays for the new ones.
    ],
)
def test_a_dishonest_resume_gets_nothing_for_free(later, expected):
    attempts = [attempt(Ending.INTERRUPTED, "", "abc")]
    counts = count_stream(attempts + [attempt(Ending.FINISHED, *it) for it in later])
    assert (counts.requests, counts.output_tokens) == expected
    assert counts.prompt_tokens == counts.requests * PROMPT
