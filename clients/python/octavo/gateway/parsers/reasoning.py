"""Separates a model's reasoning from its answer while the text is streamed."""

from enum import Enum

OPENING, CLOSING = "<think>", "</think>"


class ReasoningState(Enum):
    BEFORE = "reasoning may open"
    INSIDE = "reasoning is open"
    AFTER = "the answer is next"
    ANSWER = "the answer has begun"


def state_after(prompt: str) -> ReasoningState:
    """Returns the state in which a reply to this prompt starts.

    A chat template may open the reasoning itself, or close it to turn reasoning off.
    """
    if prompt.rstrip().endswith(OPENING):
        return ReasoningState.INSIDE
    return ReasoningState.ANSWER if prompt.rstrip().endswith(CLOSING) else ReasoningState.BEFORE


class ReasoningSplitter:
    """Splits one choice's text. White space around the reasoning belongs to neither part."""

    def __init__(self, state: ReasoningState) -> None:
        self._state = state
        self._held: list[str] = []
        self._is_holding_space = False
        self._has_reasoned = False

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the new reasoning and the new answer."""
        if self._is_holding_space and not (text.strip() or is_last):
            # More white space decides nothing, and rereading a long run would take quadratic time.
            self._held.append(text)
            return "", ""
        text, self._held, reasoning = "".join([*self._held, text]), [], ""
        if self._state is ReasoningState.BEFORE:
            if text.lstrip().startswith(OPENING):
                text, self._state = text.lstrip().removeprefix(OPENING), ReasoningState.INSIDE
            elif OPENING.startswith(text.lstrip()) and not is_last:
                text, self._held = "", [text]
            else:
                self._state = ReasoningState.ANSWER
        if self._state is ReasoningState.INSIDE:
            reasoning, text = self._reason(text if self._has_reasoned else text.lstrip(), is_last)
        if self._state is ReasoningState.AFTER and (text := text.lstrip()):
            self._state = ReasoningState.ANSWER
        self._is_holding_space = any(map(str.isspace, self._held))
        return reasoning, text

    def _reason(self, text: str, is_last: bool) -> tuple[str, str]:
        reasoning, is_closed, rest = text.partition(CLOSING)
        if is_closed:
            self._state = ReasoningState.AFTER
        elif not is_last:
            start = text.rfind("<")
            if start >= 0 and CLOSING.startswith(text[start:]):
                reasoning = text[:start]
            self._held = [text[len(reasoning.rstrip()) :]]
        reasoning = reasoning.rstrip()
        self._has_reasoned |= bool(reasoning)
        return reasoning, rest
