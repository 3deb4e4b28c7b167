"""Reads the tensors of a file that torch saved before 1.6, as most ports' checkpoints are.

`torch.load` opens those only by running their pickles in full. Here a pickle can name nothing but
dictionaries and inert stand-ins, and the tensors are made afterwards, as checked views of bytes.

The file is five pickles: a magic number, a version, the system's sizes, the contents, and a list of
storages. Each storage follows, as its count of items and then those items.
"""

import pickle
from collections import OrderedDict
from typing import Any, BinaryIO

import torch

from pydarknet.util import files

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}


class _Skipped:
    """Stands in for a value that is not needed, such as a NumPy score."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        pass


class _Reader(pickle.Unpickler):
    """Unpickles one part of the file. Its stand-ins are its own, since a pickle can alter them."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")
        self.dtypes: dict[str, torch.dtype] = {}
        """Each storage's type, by its key."""
        self._skipped = type("Skipped", (_Skipped,), {})
        self._tensor = type("Tensor", (_Skipped,), {})

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path == "collections.OrderedDict":
            return OrderedDict
        if path in _STORAGES:
            return path
        if path in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return self._tensor
        if path == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if module.partition(".")[0] in ("numpy", "_codecs"):
            return self._skipped
        raise pickle.UnpicklingError(f"GLOBAL {path} is not allowed.")

    def persistent_load(self, saved: Any) -> str:
        _, kind, key, _device, _count, view = saved
        if view is not None:
            raise pickle.UnpicklingError("It has a view of a storage.")
        self.dtypes[key] = _STORAGES[kind]
        return key

    def with_tensors(self, value: Any, storages: dict[str, torch.Tensor], depth: int = 2) -> Any:
        """A state dict, or a checkpoint with one in it, with real tensors for the stand-ins."""
        if isinstance(value, self._tensor):
            key, offset, shape, strides, *_ = vars(value)["arguments"]
            return storages[key].as_strided(shape, strides, offset)
        if isinstance(value, dict) and depth:
            return {name: self.with_tensors(x, storages, depth - 1) for name, x in value.items()}
        return value


def load(path: files.PathLike) -> object:
    """The file's contents. A damaged or foreign file may raise any error."""
    with open(path, "rb") as file:
        magic, _version, system = (_Reader(file).load() for _ in range(3))
        if magic != _MAGIC or not system["little_endian"]:
            raise pickle.UnpicklingError("It is not a little-endian file of torch's.")
        reader = _Reader(file)
        contents = reader.load()
        storages = {key: _storage(file, reader.dtypes[key]) for key in _Reader(file).load()}
    return reader.with_tensors(contents, storages)


def _storage(file: BinaryIO, dtype: torch.dtype) -> torch.Tensor:
    count = int.from_bytes(file.read(8), "little")
    raw = torch.empty(count * dtype.itemsize, dtype=torch.uint8, device="cpu")
    if file.readinto(raw.numpy()) < len(raw):  # type: ignore[attr-defined]
        raise EOFError
    return raw.view(dtype)
