"""What request.proto says that each option does, written the slow and obvious way."""

from collections import Counter
from math import inf

import pytest
import torch

TOLERANCE = 1e-3


@torch.inference_mode()
def all_logits(model, prompt, output=(), *, embedding_table=None, position_ids=None, **_):
    """After each token of the prompt and the output."""
    ids, inputs = torch.tensor([*prompt, *output]), {}
    if embedding_table is None:
        inputs["input_ids"] = ids[None]
    else:
        is_virtual = ids >= model.config.vocab_size
        embeddings = model.get_input_embeddings()(ids * ~is_virtual)
        rows = ids[is_virtual] - model.config.vocab_size
        embeddings[is_virtual] = torch.as_tensor(embedding_table)[rows]
        inputs["inputs_embeds"] = embeddings[None]
    if position_ids:
        later = range(position_ids[-1] + 1, position_ids[-1] + 1 + len(output))
        inputs["position_ids"] = torch.tensor([[*position_ids, *later]])
    # Without a mask, transformers takes a jump in the positions to start another sequence.
    return model(**inputs, attention_mask=torch.ones_like(ids)[None]).logits[0]


def output_logits(model, prompt, output, **options):
    """Returns the logits that each output token was picked from."""
    return all_logits(model, prompt, output[:-1], **options)[len(prompt) - 1 :]


def end_ids(model, options):
    own = [] if options.get("ignore_eos") else [model.config.eos_token_id]
    return [options["end_id"]] if "end_id" in options else own


def edited(model, scores, prompt, output, options):
    """Bias, penalties and bans."""
    scores, tokens = scores.clone(), [*prompt, *output]
    for token_id, value in options.get("logit_bias", {}).items():
        scores[token_id] += value
    if penalty := options.get("repetition_penalty"):
        seen = [token_id for token_id in set(tokens) if token_id < len(scores)]
        scores[seen] = torch.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    presence, frequency = options.get("presence_penalty", 0), options.get("frequency_penalty", 0)
    for token_id, count in Counter(output).items() if presence or frequency else ():
        scores[token_id] -= presence + frequency * count
    words = list(options.get("bad_words", ()))
    if size := options.get("no_repeat_ngram_size"):
        words += [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
    banned = [word[-1] for word in words if ends_with(tokens, word[:-1])]
    if len(output) < options.get("min_tokens", 0):
        banned += [*end_ids(model, options), *options.get("stop_token_ids", ())]
    scores[[token_id for token_id in banned if token_id < len(scores)]] = -inf
    return scores


def ends_with(tokens, word):
    return not word or tokens[-len(word) :] == list(word)


def distribution(scores, output, options):
    """The log-probabilities that a token is drawn with, after temperature and the filters."""
    scores = scores.double() / options.get("temperature", 1)
    if top_k := options.get("top_k"):
        scores[scores < scores.topk(top_k).values[-1]] = -inf
    top_p = first_top_p = options.get("top_p", 1)
    for token_id in output if "top_p_decay" in options else ():
        top_p = max(top_p * options["top_p_decay"], options.get("top_p_min", 1e-6))
        if token_id == options.get("top_p_reset_id"):
            top_p = first_top_p
    if top_p < 1:
        shares, order = scores.softmax(0).sort(descending=True)
        scores[order[shares.cumsum(0) - shares >= top_p]] = -inf
    shares = scores.softmax(0)
    scores[shares < options.get("min_p", 0) * shares.max()] = -inf
    return scores.log_softmax(0)


def ending(model, prompt, output, options):
    """Why an output ends at its last token, or None."""
    if output[-1] in end_ids(model, options):
        return "end_id"
    words = [*options.get("stop_words", ()), *([i] for i in options.get("stop_token_ids", ()))]
    if any(ends_with([*prompt, *output], word) for word in words):
        return "stop"
    return "length" if len(output) == options["max_tokens"] else None


def assert_close(actual, expected):
    actual, expected = (torch.as_tensor(v, dtype=torch.float64) for v in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)


def assert_top(tops, logprobs, count):
    """`logprobs` has a row for each entry. Near ties may come in either order."""
    assert [len(top) for top in tops] == [count] * len(logprobs)
    if tops:
        values = [list(top.values()) for top in tops]
        assert_close(values, logprobs.topk(count).values)
        assert_close(values, logprobs.gather(1, torch.tensor([list(top) for top in tops])))


def assert_follows(model, prompt, completion, options, process=None, num_valid_ids=None):
    """Checks each token, the ending and the log-probabilities of a request that is no search.

    `process(logits, tokens)` edits in place. A sampled token must be one that the filters keep.
    """
    output = completion.token_ids
    logits = output_logits(model, prompt, output, **options)
    is_sampled = options.keys() & {"temperature", "top_k", "top_p", "min_p", "top_p_decay"}
    drawn = []
    for place, token_id in enumerate(output):
        scores, before = logits[place].clone(), output[:place]
        if process:
            process(scores, [*prompt, *before])
        scores = edited(model, scores, prompt, before, options)[:num_valid_ids]
        if is_sampled:
            drawn.append(float(distribution(scores, before, options)[token_id]))
            assert drawn[-1] > -inf, f"token {place} should have been filtered out"
        else:
            drawn.append(0.0)
            assert token_id == scores.argmax(), f"token {place}"
    reasons = [ending(model, prompt, output[: i + 1], options) for i in range(len(output))]
    assert completion.finish_reason
    assert reasons == [None] * (len(output) - 1) + [completion.finish_reason]
    assert_logprobs(completion, logits, options, num_valid_ids, drawn)


def assert_logprobs(completion, logits, options, num_valid_ids=None, drawn=None):
    logprobs = logits.log_softmax(1)
    own = logprobs[range(len(logits)), completion.token_ids]
    if options.get("logprobs"):
        assert_close(completion.logprobs, drawn if options.get("normalize_logprobs") else own)
        assert completion.cumulative_logprob == pytest.approx(float(own.sum()), abs=TOLERANCE)
        if count := options.get("top_logprobs"):
            assert_top(completion.top_logprobs, logprobs[:, :num_valid_ids], count)
    if options.get("generation_logits"):
        assert_close(completion.generation_logits, logits)


def assert_prompt_scores(model, prompt, completion, options, num_valid_ids=None):
    logits = all_logits(model, prompt, **options)
    logprobs = logits[:-1].log_softmax(1)
    if options.get("prompt_logprobs"):
        assert_close(completion.prompt_logprobs, logprobs[range(len(logprobs)), prompt[1:]])
        if count := options.get("top_logprobs"):
            assert_top(completion.prompt_top_logprobs, logprobs[:, :num_valid_ids], count)
    if options.get("context_logits"):
        assert_close(completion.context_logits, logits)


def search(model, prompt, options, process=None, num_valid_ids=None, is_stopped=None):
    """Beam search over every candidate. Returns (tokens, score, reason) for each, best first."""
    widths = options.get("beam_widths") or [options["beam_width"]]
    most, max_tokens = max(options.get("beam_width", 1), *widths), options["max_tokens"]
    power, early_stopping = options.get("length_penalty", 0), options.get("early_stopping", 1)
    live, finished = [([], 0.0)], []
    for length in range(1, max_tokens + 1):
        width = widths[min(length, len(widths)) - 1]
        rows = []
        for output, score in live:
            logits = all_logits(model, prompt, output, **options)[-1].clone()
            if process:
                process(logits, [*prompt, *output])
            gains = edited(model, logits.log_softmax(0), prompt, output, options)
            rows.append(score + gains[:num_valid_ids].double())
        scores = torch.stack(rows)
        merits = scores + options.get("diversity_rate", 0) * torch.arange(len(live))[:, None]
        parents, live = live, []
        for rank, cell in enumerate(merits.flatten().topk(scores.shape[1]).indices):
            parent, token_id = divmod(int(cell), scores.shape[1])
            output, score = [*parents[parent][0], token_id], float(scores[parent, token_id])
            if len(live) == width or score == -inf or (length == max_tokens and rank == width):
                break
            reason = ending(model, prompt, output, options)
            if reason != "end_id" and is_stopped and is_stopped(output):
                reason = "stop"
            if not reason:
                live.append((output, score))
            elif rank < width:
                finished.append((output, score / length**power, reason))
        live.sort(key=lambda beam: -beam[1])
        finished = sorted(finished, key=lambda beam: -beam[1])[:most]
        if not live:
            break
        horizon = max_tokens if early_stopping == 2 and power > 0 else length
        if len(finished) == most and (
            early_stopping == 1 or live[0][1] / horizon**power <= finished[-1][1]
        ):
            break
    finished += [([], -inf, "no_token_allowed")] * most
    return finished[: options.get("num_sequences", most)]


def their_beams(model, prompt, options, **arguments):
    """Returns the beams of transformers' `generate`, in the form that `assert_beams` takes."""
    options, end_id = dict(options), options.get("end_id", model.config.eos_token_id)
    options.pop("adapter", None)
    if bias := options.pop("logit_bias", None):
        arguments["sequence_bias"] = [[[token_id], value] for token_id, value in bias.items()]
    arguments["early_stopping"] = (False, True, "never")[options.pop("early_stopping", 1)]
    names = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
    names |= {"end_id": "eos_token_id", "bad_words": "bad_words_ids", "beam_width": "num_beams"}
    arguments |= {"length_penalty": 0.0} | {names.get(k, k): v for k, v in options.items()}
    result = model.generate(
        input_ids=torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        **arguments,
        num_return_sequences=options["beam_width"],
        pad_token_id=end_id,
        output_scores=True,
        return_dict_in_generate=True,
    )
    beams = []
    for row, score in zip(result.sequences.tolist(), result.sequences_scores.tolist(), strict=True):
        output = row[len(prompt) :]
        if end_id in output:
            beams.append((output[: output.index(end_id) + 1], score, "end_id"))
        else:
            beams.append((output, score, "length"))
    return beams


def assert_beams(completion, expected):
    beams = completion.sequences
    assert [beam.token_ids for beam in beams] == [output for output, *_ in expected]
    assert_close([beam.beam_score for beam in beams], [score for _, score, _ in expected])
    assert [beam.finish_reason for beam in beams] == [reason for *_, reason in expected]
    assert [beam.index for beam in beams] == list(range(len(expected)))
