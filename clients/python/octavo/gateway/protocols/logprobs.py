"""Log-probabilities in OpenAI's two forms."""

import codecs
from collections.abc import Iterator

from octavo.gateway.backend.exchange import Tokens
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.operations.schemas import Json

# JSON has no minus infinity, and this is OpenAI's stand-in.
_LOWEST = -9999.0

_Scored = tuple[int, float]


def for_chat(model: ServedModel, tokens: Tokens) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        text, data = model.token_text(token_id), model.token_bytes(token_id)
        return {"token": text, "logprob": logprob, "bytes": list(data)}

    content = [
        entry(*own) | {"top_logprobs": [entry(*other) for other in top]}
        for own, top in _rows(tokens)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Formats one choice's log-probabilities, with text offsets that continue across chunks."""

    def __init__(self, model: ServedModel) -> None:
        self.offset = 0
        self._model = model
        self._has_text = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def extend(
        self, columns: Json, tokens: Tokens, source: str = "", is_trimmed: bool = False
    ) -> None:
        """Appends the tokens to `columns`.

        For a prompt, `source` is its text, in which special tokens may be spelt out.
        """
        text = self._model.token_text
        for token_id in tokens.ids:
            columns["tokens"].append(text(token_id))
            columns["text_offset"].append(self.offset)
            data = self._model.text_bytes(token_id)
            if not data and source.startswith(text(token_id), self.offset):
                data = self._model.token_bytes(token_id)
            if data and not self._has_text:
                data, self._has_text = data.removeprefix(b" " * is_trimmed), True
            self.offset += len(self._decoder.decode(data))
        # A prompt's first token has no log-probability.
        unscored = [None] * (len(tokens.ids) - len(tokens.logprobs))
        columns["token_logprobs"] += unscored
        columns["top_logprobs"] += unscored
        for own, top in _rows(tokens):
            likeliest: dict[str, float] = {}
            for token_id, logprob in (*top, own):
                likeliest.setdefault(text(token_id), logprob)
            columns["token_logprobs"].append(own[1])
            columns["top_logprobs"].append(likeliest)


def empty_columns() -> Json:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _rows(tokens: Tokens) -> Iterator[tuple[_Scored, list[_Scored]]]:
    count = len(tokens.logprobs)
    width = len(tokens.top_ids) // max(count, 1)
    tops = list(zip(tokens.top_ids, map(_finite, tokens.top_logprobs), strict=True))
    scored_ids = tokens.ids[len(tokens.ids) - count :]
    for row, own in enumerate(zip(scored_ids, map(_finite, tokens.logprobs), strict=True)):
        yield own, tops[row * width : (row + 1) * width]


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST
