"""Turns the inputs of a request for an embedding or scores into token ids.

Texts and pairs get the tokens that sentence-transformers gives them.
"""

import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from scheduler_service.admission import bounds
from scheduler_service.admission.chat_images import count_images
from scheduler_service.admission.embedding_batches import map_prompts
from scheduler_service.admission.pooling_rules import prompt_text
from scheduler_service.admission.prompt_ids import given_ids, read_prompt, with_special_tokens
from scheduler_service.model.served_model import RequestLimits, ServedModel
from scheduler_service.model.tokenizer import EncodeOptions, Tokenizer, TooManyTokensError

_PAIR_ROLES = ("query", "document")


class PooledPrompts:
    """Reads one request's inputs. Its texts are tokenised in one call, and a shared query once."""

    def __init__(
        self,
        request: pb.GenerateRequest,
        model: ServedModel,
        limits: RequestLimits,
        options: EncodeOptions,
    ) -> None:
        self._request, self._model, self._config = request, model, model.config.pooling
        self._limit = limits.max_pooled_tokens
        own = request.encoder
        self._truncates = own.truncate if own.HasField("truncate") else limits.truncates_inputs
        self._options = replace(options, max_tokens=self._limit, truncates=self._truncates)
        self._field = "encoder.prompt" if own.HasField("prompt") else "prompt"
        self._prefix = prompt_text(request, model)
        self._lowercases = model.config.encoder.lowercases
        self._known: dict[str, array[int]] = {}
        # These are the pairs so far, each with the place from which its tokens are of type 1.
        self._second_types: list[tuple[array[int], int]] = []
        # As in transformers, a causal model's head reads the last token that is not padding.
        has_head = request.output.scores and (
            not self._config.has_label_tokens or (options.adapter and options.adapter.num_labels)
        )
        self._drops_padding = has_head and self._config.HasField("pad_token_id")

    def read(self, prompts: Sequence[pb.Prompt]) -> list["array[int]"]:
        if texts := [*dict.fromkeys(map(self._cased, self._plain_texts(prompts)))]:
            self._known = self._tokenizer.encode_short_texts(texts)
        inputs, model = map_prompts(self._read_one, prompts), self._model
        # As unsigned values, negative ids are too large as well.
        if np.frombuffer(b"".join(inputs), np.uint32).max() >= model.vocab_size:
            map_prompts(lambda it: bounds.ids_below(self._field, it, model.vocab_size), inputs)
        for token_ids, start in self._second_types:
            # The worker takes an id beyond the vocabulary for a token of the second type.
            np.frombuffer(token_ids, np.int32)[start:] += model.config.vocab_size_padded
        return inputs

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self._model.tokenizer
        return self._model.tokenizer

    def _plain_texts(self, prompts: Sequence[pb.Prompt]) -> Iterator[str]:
        for prompt in prompts:
            kind = prompt.WhichOneof("kind")
            if kind == "text" and not self._config.uses_chat_template:
                yield self._prefix + prompt.text
            elif kind == "pair" and not self._renders_pairs:
                yield from (self._prefix + prompt.pair.first, prompt.pair.second)

    def _read_one(self, prompt: pb.Prompt) -> "array[int]":
        if prompt.HasField("token_ids"):
            token_ids = given_ids(prompt)
        else:
            try:
                token_ids = self._tokenize(prompt)
            except TooManyTokensError as error:
                raise self._too_long(prompt, f"at least {error.num_tokens}") from None
        if not token_ids:
            raise OctavoError.invalid(
                self._field, f"must have 1 to {self._limit} tokens, and has 0"
            )
        if len(token_ids) > self._limit:
            raise self._too_long(prompt, str(len(token_ids)))
        if self._drops_padding:
            places = np.flatnonzero(np.asarray(token_ids) != self._config.pad_token_id)
            return token_ids[: places.max(initial=0) + 1]
        return token_ids

    def _too_long(self, prompt: pb.Prompt, count: str) -> OctavoError:
        problem = f"must have 1 to {self._limit} tokens, and has {count}"
        if not (prompt.HasField("token_ids") or self._truncates):
            problem += ". To cut it, set truncate, or start the server with --truncate-inputs"
        return OctavoError.too_long(self._field, problem)

    def _tokenize(self, prompt: pb.Prompt) -> "array[int]":
        if prompt.HasField("pair"):
            return self._read_pair(prompt.pair)
        if prompt.HasField("chat"):
            return self._read_chat(prompt)
        if self._config.uses_chat_template:
            return self._read_chat(self._as_chat({"user": prompt.text}))
        text = self._prefix + prompt.text
        own_ids = self._ids(text, is_cut=bool(prompt.truncate_prompt_tokens))
        token_ids = with_special_tokens(own_ids, prompt, self._tokenizer)
        has_closing = prompt.add_special_tokens or not prompt.HasField("add_special_tokens")
        return self._fitted(token_ids, self._tokenizer.closing_ids if has_closing else array("i"))

    def _read_pair(self, pair: pb.TextPair) -> "array[int]":
        most = pair.max_second_tokens
        if self._renders_pairs:
            second = pair.second
            if most and len(token_ids := self._ids(second, is_cut=True)) > most:
                second = self._tokenizer.decode(token_ids[:most].tolist())
            texts = dict(zip(_PAIR_ROLES, (pair.first, second), strict=True))
            return self._read_chat(self._as_chat(texts))
        first_ids = self._ids(self._prefix + pair.first)
        second_ids = self._ids(pair.second, is_cut=bool(most))[: most or None]
        form = self._tokenizer.pair_form
        if self._truncates:
            room = max(self._limit - form.num_ids, 0)
            num_first, num_second = _longest_first(len(first_ids), len(second_ids), room)
            first_ids, second_ids = first_ids[:num_first], second_ids[:num_second]
        token_ids = form.opening + first_ids + form.middle + second_ids + form.closing
        if self._config.has_token_types and form.num_second_type is not None:
            start = len(token_ids) - len(second_ids) - form.num_second_type
            self._second_types.append((token_ids, start))
        return token_ids

    def _read_chat(self, prompt: pb.Prompt) -> "array[int]":
        if count_images(prompt.chat):
            raise OctavoError.invalid("prompt.chat", "images cannot be embedded or scored")
        token_ids = read_prompt(prompt, self._model, self._options)
        if not (self._truncates and len(token_ids) > self._limit):
            return token_ids
        # The model reads its answer off the template's ending, so that stays. It is what two
        # chats with different texts end in.
        endings = []
        for text in ("a", "1"):
            other = pb.Prompt()
            other.CopyFrom(prompt)
            for message in other.chat.messages:
                message.content = text
                message.ClearField("parts")
            endings.append(read_prompt(other, self._model, self._options)[::-1])
        differs = (a != b for a, b in zip(*endings, strict=False))
        count = next((index for index, it in enumerate(differs) if it), 0)
        return self._fitted(token_ids, endings[0][: min(count, self._limit - 1)][::-1])

    def _as_chat(self, texts: dict[str, str]) -> pb.Prompt:
        messages = [pb.ChatMessage(role=role, content=text) for role, text in texts.items()]
        if self._prefix:
            # Only the folder's own prompts may spell control tokens.
            is_callers = self._request.pooling.HasField("instruction")
            system = pb.ChatMessage(role="system", content=self._prefix, is_untrusted=is_callers)
            messages.insert(0, system)
        chat = pb.Chat(
            messages=messages,
            template_variables=self._config.template_variables,
            omit_generation_prompt=not self._config.adds_generation_prompt,
        )
        return pb.Prompt(chat=chat)

    @cached_property
    def _renders_pairs(self) -> bool:
        """Whether the chat template has a place for a query and a document."""
        template = self._tokenizer.chat.source(self._options.adapter)
        if all(re.search(f"""["']{role}["']""", template) for role in _PAIR_ROLES):
            return True
        if self._config.uses_chat_template or (template and self._config.has_label_tokens):
            problem = (
                "the model's chat template has no place for the roles query and document. "
                "Start the server with a --chat-template that has"
            )
            raise OctavoError.invalid("model", problem)
        return False

    def _cased(self, text: str) -> str:
        return text.lower() if self._lowercases else text

    def _ids(self, text: str, is_cut: bool = False) -> "array[int]":
        """Returns a text's own ids. With `is_cut`, it may be of any length."""
        if (token_ids := self._known.get(text := self._cased(text))) is None:
            options = replace(self._options, max_tokens=None) if is_cut else self._options
            token_ids = self._tokenizer.encode(text, options, add_special_tokens=False)
            self._known[text] = token_ids
        return token_ids

    def _fitted(self, token_ids: "array[int]", ending: "array[int]") -> "array[int]":
        """Cuts an input to the limit if it may, and puts back the ids that it must end with."""
        if not (self._truncates and len(token_ids) > self._limit):
            return token_ids[:]
        return token_ids[: self._limit - len(ending)] + ending


def _longest_first(num_first: int, num_second: int, room: int) -> tuple[int, int]:
    """Returns how much of each text to keep, if the longer one always loses the next token."""
    if num_first + num_second <= room:
        return num_first, num_second
    shorter = min(num_first, num_second, room // 2)
    return (room - shorter, shorter) if num_first > num_second else (shorter, room - shorter)
