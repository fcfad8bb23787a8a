"""Cuts a trace at the head, into the body that `Model.forward` runs and a tail for the logits."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from gpu_worker.layers.attention import ForwardStep
from gpu_worker.models.fallback.fusion import Fuser
from gpu_worker.models.fallback.graph import Node, Operation, UnsupportedError, ordered
from gpu_worker.models.fallback.operations import Attention, Loader, Matmul
from gpu_worker.models.fallback.tracing import Trace

Body = Callable[[Tensor, ForwardStep], Tensor]


@dataclass(frozen=True, eq=False)
class Plan:
    trace: Trace
    output: Node  # the head's input, for the step's last tokens
    head: Node
    head_form: Matmul

    @classmethod
    def of(cls, trace: Trace, loader: Loader, max_positions: int) -> "Plan":
        """This rewrites the trace's nodes. The loader is for trying them out."""

        def stop(node: Node) -> bool:
            return node.is_activation and isinstance(node.target, Operation)

        head, *others = (it for it in ordered([trace.logits], stop) if stop(it))
        form = head.target
        if others or not isinstance(form, Matmul) or head.shape != trace.logits.shape:
            raise UnsupportedError("its logits do not come from one linear module")
        return cls(trace, Fuser(trace, head.args[0], loader, max_positions).fuse(), head, form)

    @property
    def head_name(self) -> str:
        return self.head_form.parts[0][0]

    @property
    def operations(self) -> list[Operation[Loader]]:
        targets = (it.target for it in ordered([self.output]))
        return [it for it in targets if isinstance(it, Operation)]

    @property
    def layers(self) -> tuple[Attention, ...]:
        found = (it for it in self.operations if isinstance(it, Attention))
        return tuple(sorted(found, key=lambda it: it.layer))

    def load_body(self, loader: Loader) -> Body:
        """Return a function from the embeddings, which it overwrites, to the head's input."""
        trace = self.trace
        inputs = [trace.embeddings, trace.token_ids, trace.positions]
        program = loader.program([*inputs, trace.num_tokens, trace.num_rows], [self.output])

        def body(x: Tensor, step: ForwardStep) -> Tensor:
            own = step.inputs
            given = x[None], own.token_ids, own.positions, len(x), len(own.last_tokens)
            return loader.rows(program(step, *given)[0])

        return body

    def load_tail(self, loader: Loader) -> Callable[[Tensor], Tensor]:
        """Return a function that does what follows the head, such as a scale or a soft cap."""
        program = loader.program([self.head, self.trace.num_tokens], [self.trace.logits])
        return lambda logits: program(None, logits[None], len(logits))[0][0]
