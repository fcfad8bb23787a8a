"""Converts torch's pickled weights to safetensors, so that no server has to unpickle.

As a program: python -m octavo.io.torch_pickle SOURCE.bin TARGET.safetensors
"""

import sys
from pathlib import Path


def convert(source: Path, target: Path) -> None:
    """Raises ValueError unless `source` is a flat dict of tensors. Runs none of its code."""
    # Importing torch takes seconds, which only users of .bin files should pay.
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with source.open("rb") as file:
        try:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            # A damaged pickle can raise anything, and torch's message suggests unsafe loading.
            raise ValueError(
                f"{source.name} is damaged, or holds more than tensors ({type(error).__name__})"
            ) from error
    if not isinstance(loaded, dict):
        raise ValueError(f"{source.name} holds a {type(loaded).__name__}, not a dict of tensors")
    tensors = {}
    for name, value in loaded.items():
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        if not isinstance(name, str) or not is_dense or value.is_meta:
            raise ValueError(f"{source.name}: {name!r} is not a named tensor with dense values")
        # Tied weights share memory, which safetensors refuses.
        tensors[name] = value.detach().clone(memory_format=torch.contiguous_format)
    try:
        save_file(tensors, target)
    except SafetensorError as error:
        raise OSError(f"cannot write {target}: {error}") from error


def main(arguments: list[str]) -> None:
    if len(arguments) != 2:
        sys.exit("usage: python -m octavo.io.torch_pickle SOURCE.bin TARGET.safetensors")
    try:
        convert(Path(arguments[0]), Path(arguments[1]))
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
