"""The modules that adapters can change, numbered as the device's directory numbers them."""

from dataclasses import dataclass

from torch import Tensor

from gpu_worker.layers.adaptable import Adaptable
from gpu_worker.models.base import Model


@dataclass(frozen=True)
class Target:
    name: str
    layer: Adaptable
    first_output: int  # within the fused layer
    num_outputs: int
    is_embedding: bool
    is_head: bool

    @property
    def num_inputs(self) -> int:
        return self.layer.num_inputs

    @property
    def is_vocabulary(self) -> bool:
        return self.is_embedding or self.is_head

    def matrix(self) -> Tensor:
        """The base weight, [outputs, inputs]."""
        return self.layer.matrix()[self.first_output :][: self.num_outputs]


class Targets:
    def __init__(self, model: Model, num_layers: int) -> None:
        self.num_layers = num_layers
        self.modules: list[Target] = []
        for layer in (model.embedding, *model.linears(), model.head):
            first_output = 0
            for name, width in layer.widths.items():
                is_embedding, is_head = layer is model.embedding, layer is model.head
                self.modules.append(Target(name, layer, first_output, width, is_embedding, is_head))
                first_output += width
