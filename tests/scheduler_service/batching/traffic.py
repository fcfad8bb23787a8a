"""Random settings and requests, small enough that every limit is soon reached."""

from octavo_api.wire.limits import MAX_PIPELINE_DEPTH
from scheduler_service.batching.budget import CHUNKING
from scheduler_service.batching.fairness import Share
from scheduler_service.peft.cache.cache import AdapterCache
from tests.scheduler_service.batching.conversation_simulation import ConversationSimulation
from tests.scheduler_service.batching.fake_model import VOCAB_SIZE
from tests.scheduler_service.peft.cache_simulation import make_adapter

_ADAPTERS = [None, *map(make_adapter, "abc")]
_SHARES = [Share(), Share("heavy", 3), Share("light", 0.5), Share("plain")]
_OUTPUTS = ("prompt_logprobs", "context_logits", "generation_logits")
_BEAM_WIDTHS = [(1,), (2,), (2,), (3,), (4,), (3, 2), (1, 2, 4)]


def random_shares(random):
    return _SHARES[: random.choice([1, 1, 2, 4])]


def random_simulation(random, policy):
    has_adapters, num_device_pages = random.random() < 0.4, random.randint(1, 2)
    cache = AdapterCache(random.randint(1, 3), num_device_pages, num_device_pages)
    return ConversationSimulation(
        random,
        hold_seconds=random.choice([0, 2, 1000, 1000]),
        max_passed_over_seconds=random.choice([0, 1, 4, 4]),
        shares=random_shares(random),
        group_sizes=[random.randint(3, 14) for _ in range(random.randint(1, 2))],
        tokens_per_block=random.choice([1, 2, 4]),
        max_batch_size=random.choice([1, 2, 3, 4, 8, 8]),
        max_batch_tokens=random.choice([1, 3, 4, 8, 16]),
        depth=random.randint(1, 4),
        policy=policy,
        seed=random.getrandbits(32),
        cache=cache if has_adapters else None,
        has_drafts=random.random() < 0.4,
        chunking_policy=random.choice(list(CHUNKING)),
        step_target_seconds=random.choice([0, 0, 0.0103]),
        max_scored_tokens=random.choice([1, 3, 128]),
        max_logit_rows=random.choice([2, 3, 16]),
        wide_rows=random.choice([None, None, 2]),
    )


def random_prompt(random, simulation):
    """Often it begins as an earlier request does, and may run on into that one's output."""
    longest = simulation.max_model_len - 1
    length = random.randint(1, random.choice([longest, max(longest // 4, 1)]))
    shared = []
    if simulation.requests and random.random() < 0.7:
        earlier = random.choice(simulation.requests).sequence.token_ids
        shared = list(earlier[: random.choice([length, random.randint(0, length)])])
    return shared + [random.randrange(VOCAB_SIZE) for _ in range(length - len(shared))]


def random_wishes(random, simulation):
    wishes = {
        "stop_id": random.choice([None, None, random.randrange(VOCAB_SIZE)]),
        "max_in_flight": random.choice([1, 2, MAX_PIPELINE_DEPTH, MAX_PIPELINE_DEPTH]),
        "priority": random.choice([0.25, 0.5, 0.5, 0.5, 0.75]),
        "share": random.choice(simulation.shares),
        "adapter": random.choice(_ADAPTERS) if simulation.cache else None,
        "salt": random.choice(["", "", "", "tenant"]),
        "variant": random.randrange(2),
    }
    if simulation.has_drafts and random.random() < 0.6:
        return wishes | {
            "max_drafts": random.choice([1, 3, 9]),
            "falls_short": random.random() < 0.5,
            "stop_id": random.choice([None, *range(VOCAB_SIZE)]),
        }
    if random.random() < 0.35:
        wishes["beam_widths"] = random.choice(_BEAM_WIDTHS)
    else:
        wishes["num_sequences"] = random.choice([1, 1, 1, 2, 3])
    return wishes | {
        "outputs": tuple(name for name in _OUTPUTS if random.random() < 0.25),
        "has_callback": random.random() < 0.25,
        "is_slow_reader": random.random() < 0.6,
        "dead_end": random.randrange(VOCAB_SIZE) if random.random() < 0.15 else None,
    }


def add_random_request(random, simulation):
    prompt, wishes = random_prompt(random, simulation), random_wishes(random, simulation)
    return add_request(random, simulation, prompt, wishes)


def add_request(random, simulation, prompt, wishes):
    room = simulation.max_model_len - len(prompt)
    max_tokens = random.choice([room, random.randint(1, room), min(room, 4)])
    if "beam_widths" in wishes or wishes.get("has_callback"):
        # A round may compute every beam from its start, a token a step.
        max_tokens = min(max_tokens, 6)
    if random.random() < 0.1:
        wishes["fails_at"] = random.randrange(len(prompt) + max_tokens - 1)
    return simulation.add(prompt, max_tokens, **wishes)
