"""Log-probabilities in OpenAI's two forms, and in vLLM's form for a prompt."""

import codecs
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from octavo.gateway.backend.exchange import Tokens
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.operations.schemas import Json

# JSON has no minus infinity, and this is OpenAI's stand-in.
_LOWEST = -9999.0

_Scored = tuple[int, float]


class LogprobFormat(NamedTuple):
    # The scheduler may have sent more alternatives than this, for the prompt's sake.
    num_top: int
    spells_ids: bool
    has_special_tokens_in_text: bool

    def name(self, model: ServedModel, token_id: int) -> str:
        return f"token_id:{token_id}" if self.spells_ids else model.token_text(token_id)


def for_prompt(model: ServedModel, tokens: Tokens, num_top: int) -> list[Json | None]:
    """Maps ids to scores at each position. A token outside the likeliest has no known rank."""

    def entry(token_id: int, logprob: float, rank: int | None) -> Json:
        return {"logprob": logprob, "rank": rank, "decoded_token": model.token_text(token_id)}

    rows: list[Json | None] = [None]
    for own, top in _rows(tokens, num_top):
        row = {str(own[0]): entry(*own, None)}
        rows.append(row | {str(it[0]): entry(*it, rank) for rank, it in enumerate(top, 1)})
    return rows


def for_chat(model: ServedModel, tokens: Tokens, form: LogprobFormat) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        text, data = form.name(model, token_id), model.token_bytes(token_id)
        return {"token": text, "logprob": logprob, "bytes": list(data)}

    content = [
        entry(*own) | {"top_logprobs": [entry(*other) for other in top]}
        for own, top in _rows(tokens, form.num_top)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Formats one choice's log-probabilities, with text offsets that continue across chunks."""

    def __init__(self, model: ServedModel, form: LogprobFormat) -> None:
        self.offset = 0
        self._form = form
        self._model = model
        self._has_text = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def extend(
        self, columns: Json, tokens: Tokens, source: str = "", is_trimmed: bool = False
    ) -> None:
        """Appends the tokens to `columns`.

        For a prompt, `source` is its text, in which special tokens may be spelt out.
        """
        text, name = self._model.token_text, partial(self._form.name, self._model)
        # A prompt's text has special tokens only where its author has spelt them.
        has_all = self._form.has_special_tokens_in_text and len(tokens.logprobs) == len(tokens.ids)
        for token_id in tokens.ids:
            columns["tokens"].append(name(token_id))
            columns["text_offset"].append(self.offset)
            data = self._model.text_bytes(token_id)
            if not data and (has_all or source.startswith(text(token_id), self.offset)):
                data = self._model.token_bytes(token_id)
            if data and not self._has_text:
                data, self._has_text = data.removeprefix(b" " * is_trimmed), True
            self.offset += len(self._decoder.decode(data))
        # A prompt's first token has no log-probability.
        unscored = [None] * (len(tokens.ids) - len(tokens.logprobs))
        columns["token_logprobs"] += unscored
        columns["top_logprobs"] += unscored
        for own, top in _rows(tokens, self._form.num_top):
            likeliest: dict[str, float] = {}
            for token_id, logprob in (*top, own):
                likeliest.setdefault(name(token_id), logprob)
            columns["token_logprobs"].append(own[1])
            columns["top_logprobs"].append(likeliest)


def empty_columns() -> Json:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _rows(tokens: Tokens, num_top: int) -> Iterator[tuple[_Scored, list[_Scored]]]:
    count = len(tokens.logprobs)
    width = len(tokens.top_ids) // max(count, 1)
    tops = list(zip(tokens.top_ids, map(_finite, tokens.top_logprobs), strict=True))
    scored_ids = tokens.ids[len(tokens.ids) - count :]
    for row, own in enumerate(zip(scored_ids, map(_finite, tokens.logprobs), strict=True)):
        yield own, tops[row * width : row * width + min(width, num_top)]


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST
