"""A checkpoint whose next token depends only on the last one, so a test dictates the output."""

from itertools import pairwise

import torch

from tests.support.checkpoints import tiny_model


def scripted_model(scripts, num_valid_ids, **overrides):
    """In each script, a list of ids, a token is all but certain to follow the one before it.

    After any other token all are equally likely. The ids from `num_valid_ids` up are padding,
    and always have the largest logits.
    """
    pairs = [pair for script in scripts for pair in pairwise(script)]
    assert len(dict(pairs)) == len(pairs), "a token may have only one successor"
    model = tiny_model(tie_word_embeddings=False, **overrides)
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.model.norm.weight.fill_(1)
        embedding[:, 0] = 1
        head[num_valid_ids:, 0] = 10
        for dimension, (token_id, successor) in enumerate(pairs, start=1):
            embedding[token_id, dimension] = 1
            head[successor, dimension] = 8
    return model
