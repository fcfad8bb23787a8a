"""The ways that a request can be scheduled, and transformers' answers to compare them with."""

import copy

import torch

from octavo import Client
from tests.support.serving import generate_all, wait_until_idle, worker_status

# 24 blocks hold any one of the prompts with its output, and far from all of them.
SETTINGS = {
    "kv_blocks": 24,
    "tokens_per_block": 16,
    "max_batch_tokens": 64,
    "shared_prefix_attention": "always",
}
PROMPT_LENGTHS = (5, 16, 17, 33, 47, 150)
OPTIONS = {"max_tokens": 24, "ignore_eos": True, "logprobs": True}

_TEXT = """An octavo is a book whose sheets were each printed with sixteen pages and then folded
three times, to make eight leaves. Printers in Venice found that such a book could be carried in
one hand, and sold at a price that a student could pay. Before that, most books had been large
enough to need a desk. The compositor had to set the pages out of order, and half of them upside
down, so that they would come out right once the sheet was folded. A letter at the foot of the
first page told the binder where each gathering belonged. The folds were often left closed, and the
first reader slit them with a knife, which is how we know that some famous books were bought far
more often than they were read. Paper came in many sizes, so two octavos may differ by several
inches, and a careful catalogue gives the height as well as the format."""


def text_prompts(tokenizer):
    token_ids = tokenizer.encode(_TEXT.replace("\n", " "))
    return [token_ids[3 * i :][:length] for i, length in enumerate(PROMPT_LENGTHS)]


def run_cases(address, prompts, is_all_windowed=False, max_tokens=24, crowd_tokens=70):
    """Yields (case, prompts, completions), after checking that the case really arose.

    The server has SETTINGS. Each case has a tenant of its own, and so a cold cache.
    """
    short, long = prompts[:-1], prompts[-1]
    options = OPTIONS | {"max_tokens": max_tokens}
    with Client(address) as client:
        alone = [client.generate(prompt, tenant="alone", **options) for prompt in short[:3]]
        yield "alone", short[:3], alone

        before = worker_status(address)
        batch = generate_all(address, short, tenant="batch", **options)
        assert worker_status(address).num_steps - before.num_steps < 2 * max_tokens
        yield "batch", short, batch

        chunked = client.generate(long, tenant="long", **options)
        assert chunked.usage.num_cached_tokens == 0
        assert worker_status(address).peak_step_tokens == SETTINGS["max_batch_tokens"] < len(long)
        yield "chunked", [long], [chunked]

        related = [long, long[:100] + short[2], long + chunked.token_ids]
        cached = [client.generate(prompt, tenant="long", **options) for prompt in related]
        assert [c.usage.num_cached_tokens for c in cached] == [149, 100, 149 + max_tokens]
        yield "cached", related, cached

    before = worker_status(address)
    siblings = [long[:140] + prompt[:9] for prompt in short[:4]]
    shared = generate_all(address, siblings, tenant="shared", **options)
    # All but one waited for the prefix, which was then read once for all.
    assert sorted(c.usage.num_cached_tokens // 16 for c in shared) == [0, 8, 8, 8]
    assert worker_status(address).num_shared_tokens > before.num_shared_tokens or is_all_windowed
    yield "shared", siblings, shared

    # These all start in the 24 blocks, and outgrow them at their 35th token.
    # With drafts, some could end before that.
    options |= {"max_tokens": crowd_tokens, "max_draft_tokens": 0}
    crowd = [long[i : i + 14] for i in range(1, 70, 10)]
    before = worker_status(address)
    preempted = generate_all(address, crowd, tenant="crowd", **options)
    assert worker_status(address).num_preemptions > before.num_preemptions
    yield "preempted", crowd, preempted
    wait_until_idle(address)


@torch.inference_mode()
def teacher_forced(model, prompt, output):
    """The model's log-probabilities for each output position, [output tokens, vocabulary]."""
    ids = torch.tensor([prompt + output[:-1]], device=model.device)
    logits = model(ids, logits_to_keep=len(output)).logits[0]
    return logits.float().log_softmax(dim=-1).cpu()


def chosen(logprobs, token_ids):
    return logprobs[range(len(token_ids)), token_ids]


def logprob_errors(model, prompt, completion):
    """How far each of the completion's log-probabilities is from the model's."""
    expected = teacher_forced(model, prompt, completion.token_ids)
    return (torch.tensor(completion.logprobs) - chosen(expected, completion.token_ids)).abs()


def assert_greedy_match(model, prompt, completion, case=""):
    """If every token is the argmax after those before it, the whole is the greedy output."""
    expected = teacher_forced(model, prompt, completion.token_ids)
    margin = float(expected.topk(2).values.diff().abs().min())
    assert completion.token_ids == expected.argmax(dim=-1).tolist(), f"{case}, won by {margin:.0e}"
    error = (torch.tensor(completion.logprobs) - chosen(expected, completion.token_ids)).abs().max()
    assert error < 1e-3, case
    return float(error)


def with_bfloat16_copy(exact):
    """Buffers keep their types, as RoPE's frequencies do when transformers loads in bfloat16."""
    rounded = copy.deepcopy(exact)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16()
    return exact, rounded


def assert_within_bound(models, case, prompts, completions, score=teacher_forced):
    """`models` are transformers' in float32 and in bfloat16."""
    ours, theirs = [], []
    for prompt, completion in zip(prompts, completions, strict=True):
        output = completion.token_ids
        exact, rounded = (score(model, prompt, output) for model in models)
        expected = chosen(exact, output)
        ours.append((torch.tensor(completion.logprobs) - expected).abs())
        theirs.append((chosen(rounded, output) - expected).abs())
        # A greedy token may differ from float32's only where rounding can swap the two.
        assert (exact.amax(dim=1) - expected).max() <= 2 * (rounded - exact).abs().max(), case
    our_error, their_error = torch.cat(ours).mean(), torch.cat(theirs).mean()
    print(f"{case}: mean error {our_error:.4f}, transformers' {their_error:.4f}")
    assert their_error > 1e-5, f"{case}: the model is too sure of its tokens to show any error"
    assert our_error <= 2 * their_error, case
