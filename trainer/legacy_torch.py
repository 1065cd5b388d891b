"""Read the format that `torch.save` wrote before torch 1.6, in which TSM's weights were published.

Current versions of torch open it only by running the code that it names. The file is five pickles (a magic number,
a version, system information, the content and a list of storage keys), and then each storage's length and bytes.
"""

import os
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch

_MAGIC_NUMBER_PICKLE = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _TensorUnpickler(pickle.Unpickler):
    """Builds plain values, ordered dicts and tensors. The tensors are views of `storages`, which are filled later."""

    def __init__(self, file: BinaryIO, storages: dict[str, torch.Tensor]) -> None:
        super().__init__(file, encoding="utf-8")
        self._storages = storages
        self._unallocated_bytes = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            # `as_strided` refuses a view that reaches outside its storage.
            return lambda storage, offset, shape, strides, *_: torch.as_strided(storage, shape, strides, offset)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise pickle.UnpicklingError(f"{module}.{name} is not a tensor or a plain value")

    def persistent_load(self, persistent_id: Any) -> torch.Tensor:
        _kind, dtype, key, _device, length, view = persistent_id
        if view is not None:
            raise ValueError("it has storage views, from before torch 0.4.1")
        if key not in self._storages:
            self._unallocated_bytes -= length * dtype.itemsize
            if self._unallocated_bytes < 0:
                raise ValueError("the file is truncated")
            self._storages[key] = torch.zeros(length, dtype=dtype, device="cpu")
        return self._storages[key]


def read_legacy_file(path: Path) -> Any:
    """Raises `UnpicklingError` if the file refers to code, and `ValueError` if it is truncated or in another format."""
    storages: dict[str, torch.Tensor] = {}
    with path.open("rb") as file:
        if file.read(len(_MAGIC_NUMBER_PICKLE)) != _MAGIC_NUMBER_PICKLE:
            raise ValueError("it is in neither of torch's formats")
        _version, _system_information, content, keys = (_TensorUnpickler(file, storages).load() for _ in range(4))
        if sorted(keys) != sorted(storages):
            raise ValueError("its list of storages is incomplete")
        for key in keys:
            values = storages[key]
            length = int.from_bytes(file.read(8), "little")
            if length != len(values) or file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise ValueError("the file is truncated")
    return content
