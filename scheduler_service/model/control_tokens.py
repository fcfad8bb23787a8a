"""Tells the control tokens that a chat template writes from the same characters in a user's text.

Before rendering, each control token in untrusted text is quoted: `QUOTE` goes in after its first
character. After rendering, every control token that is still whole gets a secret mark in front,
and the quotes are removed. The tokenizer then gives a control token's id only to marked ones.
"""

import re
import secrets
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import NamedTuple

# These are printable CJK characters without case, so `repr`, `upper` and `trim` all keep them.
QUOTE = "".join(chr(0x20000 + secrets.randbelow(0xA000)) for _ in range(3))

_OUTER_PUNCTUATION = re.compile(r"^\W+|\W+$")


class MarkedText(NamedTuple):
    """A rendered chat, with the mark before each control token that is meant as one."""

    text: str
    # Whether the text also spells a control token that is meant as ordinary text.
    has_quotes: bool


def looks_like_markup(token: str) -> bool:
    """True for added tokens such as `<think>`, and false for added words and white space."""
    is_word = token[0].isalnum() or token[0].isspace() or token[0] == "▁"
    return not is_word and any(char.isalpha() for char in token)


def any_of(words: Iterable[str]) -> str:
    """Returns a regular expression that matches the longest of the words at a position.

    It is shaped as a trie, so matching costs the same for six words as for six thousand.
    """
    ordered = sorted(set(words))
    if len(ordered) < 2:
        return re.escape(ordered[0]) if ordered else "(?!)"
    branches = [
        re.escape(first) + any_of(word[1:] for word in group)
        for first, group in groupby(filter(None, ordered), key=lambda word: word[0])
    ]
    if not ordered[0]:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _unquoted(tokens: Collection[str]) -> re.Pattern[str]:
    # A token of one character stays whole when it is quoted, so look for the quote after it.
    longer = any_of(token for token in tokens if len(token) > 1)
    singles = [token for token in tokens if len(token) == 1]
    return re.compile(f"{longer}|{any_of(singles)}(?!{QUOTE})" if singles else longer)


class ControlTokens:
    """Marks a tokenizer's special tokens, and its added tokens that look like markup."""

    def __init__(self, special: Collection[str], markup: Collection[str], mark: str) -> None:
        self.special, self.markup, self._mark = special, markup, mark
        self._whole = _unquoted([*special, *markup])

    def mark(self, text: str) -> MarkedText:
        marked = self._whole.sub(lambda match: self._mark + match[0], text)
        return MarkedText(marked.replace(QUOTE, ""), QUOTE in text)


class Quoter:
    """Quotes the given tokens, but never `keywords`, which are names that a template looks up."""

    def __init__(self, tokens: Collection[str], keywords: Collection[str]) -> None:
        self._keywords = keywords
        self._token = _unquoted(tokens)
        self._token_start = re.compile(f"(?={self._token.pattern}).", re.DOTALL)
        self._brackets = {token[0] for token in tokens if not token[0].isalnum()}
        names = filter(None, (_OUTER_PUNCTUATION.sub("", token) for token in tokens))
        self._name = re.compile(rf"\s*+(?=\W{{0,3}}{any_of(names)}(?!\w)).")

    def count_unquoted(self, text: str) -> Counter[str]:
        return Counter(self._token.findall(text))

    def quote_tokens(self, text: str) -> str:
        if not self._token.search(text):
            return text
        return self._token_start.sub(rf"\g<0>{QUOTE}", text)

    def quote_fragments(self, text: str) -> str:
        """Also quotes whatever could become a control token as the template works on the text.

        A template may delete a word from the middle of a text, join two texts, or write its own
        angle brackets around a key of a tool's schema.
        """
        text = self.quote_tokens(text)
        if text not in self._keywords and (name := self._name.match(text)):
            text = name[0] + QUOTE + text[name.end() :]
        for bracket in self._brackets:
            text = text.replace(bracket, bracket + QUOTE)
        return text
