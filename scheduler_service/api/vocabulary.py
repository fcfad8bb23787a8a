"""The answer to GetVocabulary. It is made once, so that calls for it take no threads."""

import asyncio

from octavo_api.v1.executor_pb2 import GetVocabularyResponse
from scheduler_service.model.tokenizer import Tokenizer

_PAGE_TOKENS = 4096


class VocabularyPages:
    def __init__(self) -> None:
        self._made: tuple[Tokenizer, asyncio.Task[list[GetVocabularyResponse]]] | None = None

    async def of(self, tokenizer: Tokenizer) -> list[GetVocabularyResponse]:
        if self._made is None or self._made[0] is not tokenizer:
            self._made = tokenizer, asyncio.create_task(asyncio.to_thread(_pages, tokenizer))
        # A caller that leaves must not cancel the work for the others.
        return await asyncio.shield(self._made[1])


def _pages(tokenizer: Tokenizer) -> list[GetVocabularyResponse]:
    pages = []
    for first in range(0, tokenizer.num_ids, _PAGE_TOKENS):
        ids = range(first, min(first + _PAGE_TOKENS, tokenizer.num_ids))
        tokens = tokenizer.token_bytes(ids)
        special_ids = sorted(i for i in tokenizer.special_ids if i in ids)
        pages.append(GetVocabularyResponse(tokens=tokens, special_ids=special_ids))
    return pages
