import asyncio
from unittest.mock import Mock

from scheduler_service.api.vocabulary import VocabularyPages


def test_many_callers_cost_one_pass_over_the_vocabulary_even_if_the_first_leaves():
    tokenizer = Mock(num_ids=5000, special_ids={1, 4999})
    tokenizer.token_bytes.side_effect = lambda ids: [b"%d" % it for it in ids]

    async def run():
        vocabulary = VocabularyPages()
        first, *others = (asyncio.create_task(vocabulary.of(tokenizer)) for _ in range(100))
        await asyncio.sleep(0)
        first.cancel()
        return await asyncio.gather(*others)

    for pages in asyncio.run(run()):
        assert [(len(it.tokens), it.special_ids[:]) for it in pages] == [(4096, [1]), (904, [4999])]
    assert tokenizer.token_bytes.call_count == 2
