"""The modules that adapters can change, numbered as the device's directory numbers them."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from gpu_worker.layers.adaptable import Adaptable, Cut
from gpu_worker.layers.norm import Norm
from gpu_worker.models.base import Model
from octavo_api.v1 import worker_pb2


@dataclass(frozen=True)
class Target:
    """A module that adapters can change. Its sizes are those of the part that this rank holds."""

    name: str
    layer: Adaptable
    first_output: int  # within the fused layer
    num_outputs: int
    is_embedding: bool
    is_head: bool
    num_spare_ids: int = 0  # of an embedding or a head

    @property
    def num_inputs(self) -> int:
        return self.layer.num_inputs

    @property
    def cut(self) -> Cut:
        return self.layer.cuts[self.name]

    @property
    def is_vocabulary(self) -> bool:
        return self.is_embedding or self.is_head

    @property
    def bias(self) -> Tensor | None:
        bias = self.layer.bias
        return None if bias is None else bias[self.first_output :][: self.num_outputs]

    @property
    def own_ids(self) -> range:
        """The token ids whose rows this rank holds, if the module is an embedding or a head."""
        cut = self.cut
        return (
            range(cut.num_inputs)[cut.columns]
            if self.is_embedding
            else range(cut.num_outputs)[cut.rows[0]]
        )

    def token_row(self, index: int) -> Tensor:
        """Return the base weight's row for `own_ids[index]`."""
        if self.is_embedding:
            return self.matrix()[:, index]
        return next(self.layer.matrix_chunks(range(index, index + 1), 1))[0]

    def matrix(self) -> Tensor:
        """Return the base weight, [outputs, inputs]."""
        return self.layer.matrix()[self.first_output :][: self.num_outputs]

    def matrix_chunks(self, size: int) -> Iterator[Tensor]:
        """Yield the base weight, `size` outputs at a time."""
        rows = range(self.first_output, self.first_output + self.num_outputs)
        return self.layer.matrix_chunks(rows, size)

    def whole(self) -> worker_pb2.AdapterModule:
        return worker_pb2.AdapterModule(
            name=self.name,
            num_inputs=self.cut.num_inputs,
            num_outputs=self.cut.num_outputs,
            is_embedding=self.is_embedding,
            is_head=self.is_head,
            num_experts=self.layer.num_experts,
            is_norm=isinstance(self.layer, Norm),
            has_bias=self.layer.bias is not None and not self.is_vocabulary,
            num_spare_ids=self.num_spare_ids,
        )


class Targets:
    def __init__(self, model: Model) -> None:
        self.modules: list[Target] = []
        self.classifier_layers = model.pooler.describe_head() if model.pooler else []
        # Another pipeline stage may hold the embedding or the head, and an encoder has no head.
        embedding, head = getattr(model, "embedding", None), getattr(model, "head", None)
        for layer in filter(None, (embedding, *model.linears(), *model.norms(), head)):
            first_output = 0
            for name, width in layer.widths.items():
                is_embedding, is_head = layer is embedding, layer is head
                num_spare = model.num_spare_ids if is_embedding or is_head else 0
                self.modules.append(
                    Target(name, layer, first_output, width, is_embedding, is_head, num_spare)
                )
                first_output += width
