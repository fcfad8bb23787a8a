"""Fits small Medusa and EAGLE heads to a base model's own greedy output.

Tests call `fit` on a tiny model, whose output the heads partly learn by heart. On real weights:

    python -m tests.support.draft_heads HuggingFaceTB/SmolLM2-135M-Instruct OUT
"""

import argparse
import copy
import math
import random
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy, dropout, smooth_l1_loss
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from tests.support.draft_modules import (
    EAGLE_FILES,
    MEDUSA_FILES,
    Eagle,
    Medusa,
    eagle_config,
    load_base,
    save,
)


@dataclass(frozen=True)
class Recipe:
    """The defaults suit a tiny model and a few prompts, and stop while some drafts still fail."""

    new_tokens: int = 48
    end_id: int | None = None  # None goes on past the model's end token.
    seed: int = 0
    rate: float = 0.02
    dropout: float = 0.0
    temperature: float = 0.0  # Of the base model's distribution as the target. 0 is its pick.
    medusa_heads: int = 4
    medusa_layers: int = 1
    medusa_projection: str = "fitted"  # Or "copied" from the base model, or "absent" from the file.
    medusa_epochs: int = 14
    medusa_batch: int = 512  # Tokens.
    medusa_file: str = MEDUSA_FILES[0]
    eagle_config: dict = field(default_factory=dict)  # Such as bias, qkv_bias, intermediate_size.
    eagle_epochs: int = 11
    eagle_batch: int = 8  # Chats.
    eagle_file: str = EAGLE_FILES[0]


@dataclass
class Chats:
    """Padded on the right. states[:, i] has read tokens[:, i], and picks tokens[:, i + 1]."""

    tokens: torch.Tensor  # [chats, length]
    states: torch.Tensor  # [chats, length - 1, hidden]
    is_output: torch.Tensor  # [chats, length], false in the prompt and after the end token

    def __getitem__(self, rows):
        return Chats(self.tokens[rows], self.states[rows], self.is_output[rows])

    def roots(self, depth):
        """The (chat, i) whose state picks an output token that `depth` more of them follow."""
        return (self.is_output[:, 1:-depth] & self.is_output[:, 1 + depth :]).nonzero(as_tuple=True)


@torch.no_grad()
def generate(base, prompts, new_tokens, end_id=None):
    """Greedy continuations of `prompts`, which are lists of token ids."""
    # A chat template's opening is longer than a question, so it is read once for all of them.
    places = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    shared = [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, places)]
    opening = base.base_model(torch.tensor([shared]), use_cache=True) if shared else None
    # Prompts of one length make a batch that needs no mask.
    groups = defaultdict(list)
    for index, prompt in enumerate(prompts):
        groups[len(prompt)].append(index)
    chats = {}
    for length, indices in groups.items():
        tokens = torch.tensor([prompts[index] for index in indices])
        unread, cache, states = tokens[:, len(shared) :], None, []
        if opening:
            cache = copy.deepcopy(opening.past_key_values)
            cache.batch_repeat_interleave(len(indices))
            states.append(opening.last_hidden_state.expand(len(indices), -1, -1))
        for _ in range(new_tokens):
            step = base.base_model(unread, past_key_values=cache, use_cache=True)
            cache = step.past_key_values
            states.append(step.last_hidden_state)
            unread = base.get_output_embeddings()(states[-1][:, -1:]).argmax(-1)
            tokens = torch.cat([tokens, unread], dim=1)
        is_output = (torch.arange(tokens.shape[1]) >= length).repeat(len(indices), 1)
        if end_id is not None:
            is_output[:, length + 1 :] &= (tokens[:, length:-1] == end_id).cumsum(1) == 0
        parts = zip(tokens, torch.cat(states, dim=1), is_output, strict=True)
        chats.update(zip(indices, parts, strict=True))
    columns = zip(*(chats[index] for index in range(len(prompts))), strict=True)
    return Chats(*(pad_sequence(list(column), batch_first=True) for column in columns))


class _Teacher:
    """The loss, over only the tokens that the base model wrote: the rest would cost most of it."""

    def __init__(self, base, chats, temperature):
        self.seen = chats.tokens[chats.is_output].unique()
        self.projection = base.get_output_embeddings().weight.detach()[self.seen]  # [seen, hidden]
        self.temperature = temperature

    def loss(self, logits, states):
        """`logits`, [n, seen], should pick what the base model picks from `states`, [n, hidden]."""
        own = states @ self.projection.T
        if not self.temperature:
            return cross_entropy(logits, own.argmax(-1))
        # The floor keeps out denormal numbers, on which a CPU is very slow.
        gaps = ((own - own.amax(-1, keepdim=True)) / self.temperature).clamp(min=-30)
        return cross_entropy(logits, gaps.softmax(-1))


def _train(parameters, batch_loss, count, batch, epochs, rate):
    """`batch_loss` takes indices below `count`."""
    optimizer = torch.optim.AdamW(parameters, rate, betas=(0.9, 0.95), fused=True)
    steps = epochs * math.ceil(count / batch)
    batches = (rows for _ in range(epochs) for rows in torch.randperm(count).split(batch))
    for step, rows in enumerate(batches):
        optimizer.param_groups[0]["lr"] = rate * min(20 * (step + 1) / steps, 1 - step / steps)
        optimizer.zero_grad()
        batch_loss(rows).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()


def fit_medusa(base, chats, recipe):
    torch.manual_seed(recipe.seed)
    config = {
        "base_model_name_or_path": base.name_or_path,
        "medusa_num_heads": recipe.medusa_heads,
        "medusa_num_layers": recipe.medusa_layers,
    }
    is_own, is_fitted = {"fitted": (True, True), "copied": (True, False), "absent": (False, False)}[
        recipe.medusa_projection
    ]
    medusa = Medusa(config, base, is_own)
    teacher = _Teacher(base, chats, recipe.temperature)

    def fit_head(head, depth):
        blocks = head[: recipe.medusa_layers]
        projection = teacher.projection.clone().requires_grad_(is_fitted)
        chat, at = chats.roots(depth)
        states, later = chats.states[chat, at], chats.states[chat, at + depth]  # [roots, hidden]

        def batch_loss(rows):
            logits = blocks(dropout(states[rows], recipe.dropout)) @ projection.T
            return teacher.loss(logits, later[rows])

        parameters = [*blocks.parameters(), projection]
        _train(
            parameters, batch_loss, len(at), recipe.medusa_batch, recipe.medusa_epochs, recipe.rate
        )
        if is_own:
            with torch.no_grad():
                head[-1].weight.copy_(base.get_output_embeddings().weight)
                head[-1].weight[teacher.seen] = projection

    for depth, head in enumerate(medusa, start=1):
        fit_head(head, depth)
    return medusa.eval()


def fit_eagle(base, chats, recipe):
    torch.manual_seed(recipe.seed)
    eagle = Eagle(eagle_config(base, **recipe.eagle_config))
    teacher = _Teacher(base, chats, recipe.temperature)
    embeddings = base.get_input_embeddings().weight.detach()
    # Embeddings are far smaller than states. They are fitted at one scale, which fc takes after.
    gain = chats.states[chats.roots(1)].std() / embeddings.std()
    eagle.embed_tokens.weight.copy_(embeddings * gain)
    # Below the first draft EAGLE reads its own guesses, so some inputs are last epoch's outputs.
    guessed = chats.states.clone()

    def batch_loss(rows):
        batch = chats[rows]
        is_guess = batch.is_output[:, :-1] & (torch.rand(batch.states.shape[:2]) < 0.3)
        states = torch.where(is_guess[..., None], guessed[rows], batch.states)
        guesses = eagle(batch.tokens[:, 1:-1], dropout(states[:, :-1], recipe.dropout))
        guessed[rows, 1:] = guesses.detach()
        chat, at = batch.roots(1)
        guesses, wanted = guesses[chat, at], batch.states[chat, at + 1]  # [roots, hidden]
        token_loss = teacher.loss(guesses @ teacher.projection.T, wanted)
        return token_loss + 3 * smooth_l1_loss(guesses, wanted)

    parameters = [parameter for parameter in eagle.parameters() if parameter.requires_grad]
    count = len(chats.tokens)
    _train(parameters, batch_loss, count, recipe.eagle_batch, recipe.eagle_epochs, recipe.rate)
    with torch.no_grad():
        eagle.embed_tokens.weight.copy_(embeddings)
        eagle.fc.weight[:, : embeddings.shape[1]] *= gain
    return eagle.eval()


@torch.no_grad()
def accuracies(base, medusa, eagle, chats):
    """Top-1 over the whole vocabulary: of each Medusa head, and of EAGLE's first draft."""
    project = base.get_output_embeddings()

    def score(to_logits, states, depth):
        chat, at = chats.roots(depth)
        picks = torch.cat([to_logits(part).argmax(-1) for part in states[chat, at].split(256)])
        return (picks == chats.tokens[chat, at + 1 + depth]).float().mean().item()

    heads = [
        head if medusa.own_projection else torch.nn.Sequential(head, project) for head in medusa
    ]
    return {
        "medusa": [score(head, chats.states, depth) for depth, head in enumerate(heads, start=1)],
        "eagle": score(project, eagle(chats.tokens[:, 1:], chats.states), 1),
    }


def fit(base_folder_or_id, out_folder, prompts, held_out=(), **options):
    """Writes medusa/ and eagle/ in `out_folder`. `options` are the fields of `Recipe`.

    Returns the accuracies on `held_out`, or on `prompts` if there are none.
    """
    recipe = Recipe(**options)
    base = load_base(base_folder_or_id)
    chats = generate(base, [*prompts, *held_out], recipe.new_tokens, recipe.end_id)
    taught = chats[: len(prompts)]
    with torch.random.fork_rng(devices=[]):
        medusa, eagle = fit_medusa(base, taught, recipe), fit_eagle(base, taught, recipe)
    save(medusa, Path(out_folder, "medusa"), recipe.medusa_file)
    save(eagle, Path(out_folder, "eagle"), recipe.eagle_file)
    return accuracies(base, medusa, eagle, chats[len(prompts) :] if held_out else taught)


REQUESTS = (
    "Tell me about {}.|Explain {} to a child.|Why do people care about {}?|List facts about {}.|"
    "Write a short story about {}.|What is the history of {}?|How can I learn more about {}?|"
    "Write an email to a friend about {}.|What are the pros and cons of {}?|Describe {} briefly.|"
    "Give me some tips on {}.|What do people get wrong about {}?"
)
TOPICS = (
    "music,the ocean,cooking,computers,ancient Rome,gardening,football,the moon,sleep,money,dogs,"
    "painting,electricity,travel,democracy,forests,mathematics,coffee,the internet,trains,vaccines,"
    "poetry,climate change,chess,running,Japan,programming,friendship,rivers,movies,farming,"
    "gravity,schools,birds,cars,the brain,Africa,advertising,winter,languages,robots,bread,law,"
    "cities,dancing,databases,stress,recycling,airplanes,philosophy"
)
OTHER_TOPICS = "volcanoes,photography,bees,libraries,tennis,Egypt,bridges,insurance"


def chat_prompts(tokenizer, topics, count):
    questions = [form.format(topic) for form in REQUESTS.split("|") for topic in topics.split(",")]
    chats = [[{"role": "user", "content": q}] for q in random.Random(0).sample(questions, count)]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def main():
    parser = argparse.ArgumentParser(description="Fits small draft heads to a chat model.")
    parser.add_argument("base", help="a folder or a hub id")
    parser.add_argument("out", help="gets the folders medusa and eagle")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.base)
    scores = fit(
        arguments.base,
        arguments.out,
        chat_prompts(tokenizer, TOPICS, 360),
        chat_prompts(tokenizer, OTHER_TOPICS, 32),
        new_tokens=64,
        end_id=tokenizer.eos_token_id,
        rate=0.002,
        dropout=0.1,
        temperature=0.7,
        medusa_projection="copied",
        medusa_epochs=4,
        medusa_batch=128,
        eagle_config={"intermediate_size": 512},
        eagle_epochs=6,
        eagle_batch=3,
    )
    for head, score in enumerate(scores["medusa"]):
        print(f"Medusa head {head}: {score:.1%} top-1 on held-out topics")
    print(f"EAGLE, first draft: {scores['eagle']:.1%} top-1 on held-out topics")


if __name__ == "__main__":
    main()
