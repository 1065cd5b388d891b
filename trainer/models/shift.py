"""TSM's shift: an eighth of the channels comes from a later frame, and another eighth from an earlier one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

PLACEHOLDER_OP_TYPE = "TemporalShift"
_is_placeholder_enabled = ContextVar("is_placeholder_enabled", default=False)


def shift_channels(features: Tensor, segments: int, distance: int) -> Tensor:
    """`features` is [B * T, C, H, W]. Channels that would come from outside a clip are zero."""
    if torch.compiler.is_exporting() and _is_placeholder_enabled.get():
        _, channels, height, width = features.shape
        attributes: dict[str, Any] = {
            "segments": segments,
            "distance": distance,
            "channels": channels,
            "height": height,
            "width": width,
        }
        return torch.onnx.ops.symbolic(
            f"vidprep::{PLACEHOLDER_OP_TYPE}",
            [features],
            attributes,
            dtype=features.dtype,
            shape=features.shape,
            version=1,
        )
    result: Tensor = _TemporalShift.apply(features, segments, distance)
    return result


@contextmanager
def enable_shift_placeholders() -> Iterator[None]:
    """Export each shift as one ONNX node, for the caller to replace. torch's own translation is very slow to run."""
    token = _is_placeholder_enabled.set(True)
    try:
        yield
    finally:
        _is_placeholder_enabled.reset(token)


class _TemporalShift(torch.autograd.Function):
    """One copy in each direction. Autograd's own backward pass would make one for each slice assignment."""

    @staticmethod
    def forward(context: Any, features: Tensor, segments: int, distance: int) -> Tensor:
        context.segments = segments
        context.distance = distance
        return _copy_with_shift(features, segments, distance)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _copy_with_shift(gradient, context.segments, -context.distance), None, None


def _copy_with_shift(features: Tensor, segments: int, distance: int) -> Tensor:
    """A negative `distance` reverses both directions."""
    result = features.clone()
    source = features.unflatten(0, (-1, segments))
    target = result.unflatten(0, (-1, segments))
    offset = min(abs(distance), segments)
    copied_frame_count = segments - offset
    group_size = features.shape[1] // 8
    from_later = slice(0, group_size)
    from_earlier = slice(group_size, 2 * group_size)
    if distance < 0:
        from_later, from_earlier = from_earlier, from_later
    target[:, :copied_frame_count, from_later] = source[:, offset:, from_later]
    target[:, copied_frame_count:, from_later] = 0
    target[:, offset:, from_earlier] = source[:, :copied_frame_count, from_earlier]
    target[:, :offset, from_earlier] = 0
    return result
