"""Which backend a loader uses, and why."""

import functools
import logging
from importlib.util import find_spec
from typing import NamedTuple

import torch

from vidprep.errors import ResourceError, UsageError, VidprepError
from vidprep.extras import import_optional
from vidprep.loaders.dali import DaliBackend, summarize_error
from vidprep.loaders.options import ClipOptions


class BackendChoice(NamedTuple):
    name: str
    # A clause that can follow "because".
    reason: str


def choose_device(backend: str, requested_device: str | torch.device | None) -> torch.device:
    """The batches' device. This does not initialise CUDA, so a framework can still fork or select a GPU afterwards."""
    if requested_device is None:
        prefers_gpu = backend == "dali" or (backend == "auto" and is_dali_installed())
        device = torch.device("cuda" if prefers_gpu and torch.cuda.is_available() else "cpu")
    else:
        device = torch.device(requested_device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UsageError(f"device is {str(device)!r}, but torch finds no CUDA device. Omit device.")
    if backend == "dali":
        if device.type not in ("cpu", "cuda"):
            raise UsageError(f"DALI cannot load onto {str(device)!r}. Use backend='cpu'.")
        if device.type == "cpu":
            import_optional("nvidia.dali")
        elif not is_dali_installed():
            raise UsageError(f"backend is 'dali', but DALI is not installed. {_get_install_advice()}.")
    return device


def choose_backend(backend: str, device: torch.device, is_device_requested: bool) -> BackendChoice:
    """`device` is from `choose_device`, with its index. DALI is tested on it before it is chosen."""
    if backend == "dali" and device.type == "cuda" and (dali_error := _find_dali_error(device)):
        raise ResourceError(f"backend is 'dali', but {dali_error}, or use backend='cpu'.")
    if backend != "auto":
        return BackendChoice(backend, f"backend={backend} was given")
    if device.type != "cuda" and is_device_requested:
        return BackendChoice("cpu", f"the device is {device}")
    if not torch.cuda.is_available():
        return BackendChoice("cpu", "torch finds no CUDA device")
    if dali_error := _find_dali_error(device):
        _warn_once(f"vidprep decodes on the CPU because {dali_error}.")
        return BackendChoice("cpu", dali_error)
    return BackendChoice("dali", f"DALI works on {device}")


def is_dali_installed() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


@functools.cache
def _find_dali_error(device: torch.device) -> str | None:
    """Why DALI does not work on `device`, with the next step."""
    if not is_dali_installed():
        return f"DALI is not installed. {_get_install_advice()}"
    backend = DaliBackend(ClipOptions(segments=1, size=32), 1, device, workers=1, is_jpeg=True, can_antialias=False)
    try:
        backend.run_self_test()
    except (RuntimeError, OSError, VidprepError) as error:
        cause = summarize_error(error.__cause__ if isinstance(error, VidprepError) else error)
        return f"DALI cannot start on {device} ({cause}). {_get_install_advice()}"
    return None


def _get_install_advice() -> str:
    """torch runs on this driver, so the DALI build for the same major version of CUDA does too."""
    cuda_version = str(torch.version.cuda)
    extra, build = ("dali", "cuda120") if cuda_version.startswith("12") else ("dali-cuda130", "cuda130")
    return f"For CUDA {cuda_version}, install vidprep's '{extra}' extra (pip install nvidia-dali-{build})"


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("vidprep").warning(message)
