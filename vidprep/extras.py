"""Import optional dependencies, or say how to install them."""

import importlib
from types import ModuleType
from typing import NamedTuple

from vidprep.errors import UsageError


class _Extra(NamedTuple):
    name: str
    packages: str


_EXTRA_BY_MODULE = {
    **dict.fromkeys(("aiohttp", "fsspec", "s3fs"), _Extra("remote", "aiohttp fsspec s3fs")),
    **dict.fromkeys(("onnx", "onnxscript"), _Extra("onnx", "onnx onnxruntime onnxscript")),
    "onnxruntime": _Extra("onnx", "onnxruntime"),
    "ray": _Extra("ray", "ray"),
    "webdataset": _Extra("webdataset", "webdataset"),
    "decord": _Extra("decord", "decord"),
    "ffmpeg": _Extra("ffmpeg", "ffmpeg-python"),
    "nvidia.dali": _Extra("dali", "nvidia-dali-cuda120"),
}


def import_optional(module_name: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        extra = _EXTRA_BY_MODULE[module_name]
        raise UsageError(
            f"This needs vidprep's '{extra.name}' extra ({error}). Install it with: pip install {extra.packages}"
        ) from error
