"""Temporary changes to torch's process-wide backend flags."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def set_cudnn_benchmark(enabled: bool) -> Iterator[None]:
    """If `enabled`, cuDNN times its algorithms for each new shape. The choice can then differ between processes."""
    with _override_attribute(torch.backends.cudnn, "benchmark", enabled):
        yield


@contextmanager
def enforce_float32(device: torch.device) -> Iterator[None]:
    """Disable autocast and TF32. cuDNN rounds float32 convolution inputs to TF32's 10-bit mantissa by default."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        for operation in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul):
            stack.enter_context(_override_attribute(operation, "fp32_precision", "ieee"))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    previous_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous_value)
