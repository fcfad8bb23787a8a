"""The base of the chat protocols whose answer is a list of blocks: reasoning, texts and calls."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from octavo.gateway.backend.exchange import ChoiceDelta, Exchange
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.operations.conversation import ConversationBody, ConversationOperation
from octavo.gateway.parsers import events

BlockKind = Literal["text", "reasoning", "call"]
_KINDS: dict[type, BlockKind] = {
    events.Text: "text",
    events.Reasoning: "reasoning",
    events.ToolCallStart: "call",
    events.ToolCallArguments: "call",
}


@dataclass(slots=True)
class Block:
    """A run of text or of reasoning, or one tool call, whose text is its arguments."""

    kind: BlockKind
    index: int
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    # This is false while the block is open, and stays false if the output is cut off inside it.
    is_complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockOperation(ConversationOperation):
    """Gathers the neutral events of one choice into blocks. A subclass encodes them."""

    def __init__(self, body: ConversationBody, model: ServedModel) -> None:
        super().__init__(body, model)
        # Agents ask for tens of thousands of tokens, however long their prompts have grown.
        self.request.clamp_max_tokens = True
        self.blocks: list[Block] = []
        self.shows_reasoning = True
        self.finish_reason = self.stop_string = ""
        self._open: Block | None = None
        self._has_started = False

    def read_whole(self, deltas: list[ChoiceDelta]) -> None:
        """Fills `blocks` for an answer that is not streamed."""
        for _ in self._read(deltas):
            pass

    def events(self, deltas: list[ChoiceDelta], exchange: Exchange) -> Iterator[bytes]:
        if not self._has_started:
            self._has_started = True
            yield self.first_events(exchange)
        for step, block in self._read(deltas):
            if step == "grew":
                yield self.delta_events(block, block.pieces[-1])
            else:
                yield self.start_events(block) if step == "started" else self.end_events(block)

    @abstractmethod
    def first_events(self, exchange: Exchange) -> bytes:
        """Returns the events that open the stream."""

    @abstractmethod
    def start_events(self, block: Block) -> bytes: ...

    @abstractmethod
    def delta_events(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def end_events(self, block: Block) -> bytes: ...

    def _read(
        self, deltas: list[ChoiceDelta]
    ) -> Iterator[tuple[Literal["started", "grew", "ended"], Block]]:
        """Adds the output to `blocks`, and yields each change as it is made."""
        for delta in deltas:
            for event in self.plan.read(delta):
                if isinstance(event, events.Finish):
                    self.finish_reason, self.stop_string = event.reason, delta.stop_string
                    if block := self._close(event.reason not in ("length", "abort")):
                        yield "ended", block
                    break
                kind = _KINDS[type(event)]
                if kind == "reasoning" and not self.shows_reasoning:
                    continue
                block = self._open
                if not block or block.kind != kind or isinstance(event, events.ToolCallStart):
                    if block := self._close(is_complete=True):
                        yield "ended", block
                    block = self._open = Block(kind, len(self.blocks))
                    if isinstance(event, events.ToolCallStart):
                        block.name, block.call_id = event.name, event.id
                    self.blocks.append(block)
                    yield "started", block
                if not isinstance(event, events.ToolCallStart) and event.text:
                    block.pieces.append(event.text)
                    yield "grew", block

    def _close(self, is_complete: bool) -> Block | None:
        block, self._open = self._open, None
        if block:
            block.is_complete = is_complete
        return block
