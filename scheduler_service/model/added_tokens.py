"""Extends the model's tokenizer with the tokens that an adapter adds or renames."""

import json
from collections.abc import Sequence

import tokenizers

from octavo_api.adapter_format import AddedToken

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


def extended_backend(
    base: tokenizers.Tokenizer, tokens: Sequence[AddedToken]
) -> tokenizers.Tokenizer:
    """Raises ValueError unless every token gets its own id."""
    pieces = {token.id: base.model.id_to_token(token.id) for token in tokens}
    renamed = {it.id: it.content for it in tokens if pieces[it.id] not in (None, it.content)}
    # The vocabulary and merges take most of the memory, so they are shared if possible.
    backend = tokenizers.Tokenizer(_renamed(base, renamed).model if renamed else base.model)
    for stage in _STAGES:
        if (own := getattr(base, stage)) is not None:
            setattr(backend, stage, own)
    added = base.get_added_tokens_decoder()
    for token in tokens:
        fields = token._asdict()
        del fields["id"]
        added[token.id] = tokenizers.AddedToken(**fields)
    backend.add_tokens([added[token_id] for token_id in sorted(added)])
    for token_id, wanted in added.items():
        if backend.token_to_id(wanted.content) != token_id:
            raise ValueError(f"{wanted.content!r:.60} cannot have the id {token_id}")
    return backend


def _renamed(base: tokenizers.Tokenizer, names: dict[int, str]) -> tokenizers.Tokenizer:
    fields = json.loads(base.to_str())
    vocabulary = fields["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram lists each piece with its score.
        for token_id, name in names.items():
            vocabulary[token_id][0] = name
    else:
        fields["model"]["vocab"] = {names.get(i, piece): i for piece, i in vocabulary.items()}
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(fields | {"added_tokens": []}))
    except Exception as error:  # The library raises no narrower type.
        raise ValueError(f"a renamed token is needed under its old name: {error}") from None
