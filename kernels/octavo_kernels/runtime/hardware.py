"""The card's features and the classes of token counts, on which the choice of a kernel depends."""

from functools import cache
from typing import NamedTuple

import torch

# The matrix-vector kernel is compiled for each token count up to this.
MAX_MATVEC_TOKENS = 2
# The thin matmul is compiled for these counts, and each variant serves the counts below it too.
# A variant for 8 was no faster than the one for 16, and at 64 there is little to gain over cuBLAS.
THIN_TOKEN_COUNTS = (16, 32)
# The matmuls with quantised weights are compiled for these counts in the same way.
QUANTIZED_TOKEN_COUNTS = (16, 64, 128, 256, 512)
# A step at each of these sizes, and the largest step, compile every variant of every matmul.
MATVEC_TOKEN_COUNTS = tuple(
    sorted({*range(1, MAX_MATVEC_TOKENS + 1), *THIN_TOKEN_COUNTS, *QUANTIZED_TOKEN_COUNTS})
)


class Card(NamedTuple):
    capability: int  # 89 is compute capability 8.9
    num_sms: int


# The CPU, where Triton's interpreter runs the kernels, has none of a card's features.
_CARDS_BY_DEVICE_TYPE = {"cpu": Card(0, 1)}


def simulate(card: Card) -> None:
    """Makes launches on meta tensors choose their kernels and tiles as they would on this card.

    Those choices are cached, so a process can simulate only one card.
    """
    _CARDS_BY_DEVICE_TYPE["meta"] = card


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return _CARDS_BY_DEVICE_TYPE[device.type]
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


@cache
def is_hopper(device: torch.device) -> bool:
    return card_of(device).capability // 10 == 9


@cache
def count_sms(device: torch.device) -> int:
    return card_of(device).num_sms


@cache
def has_tma(device: torch.device) -> bool:
    """Whether the card has the Tensor Memory Accelerator, which serves tensor descriptors."""
    return card_of(device).capability >= 90


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cpu" or card_of(device).capability >= 80


def has_int8_matmul(device: torch.device) -> bool:
    """Whether two INT8 operands can be multiplied. Triton cannot compile that for Turing."""
    return device.type == "cpu" or card_of(device).capability >= 80


def has_fp8(device: torch.device) -> bool:
    return device.type == "cpu" or card_of(device).capability >= 89


def tile_width(size: int) -> int:
    """Returns the narrowest tile that holds `size` values and that the tensor cores accept."""
    return max(16, 1 << (size - 1).bit_length())
