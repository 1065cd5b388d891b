"""Class probabilities for a stream of clips, in forward passes that are sized by the device's memory."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vidprep.errors import UsageError
from vidprep.trainer.torch_flags import enforce_float32, set_cudnn_benchmark

# A ResNet-50's activations peak at an estimated 20 times its input, which gives under a tenth of the GPU's memory.
_GPU_MEMORY_PER_INPUT_BYTE = 256
# The last pass of a stream is padded to the full size, so a larger pass wastes more on a short stream.
_MAX_INPUT_BYTES = 128 * 2**20
_MAX_VIEWS = 64


def count_views_per_pass(view_bytes: int, device: torch.device) -> int:
    """From the GPU's total memory and not its free memory, so that every run on one GPU model uses the same shape."""
    if device.type != "cuda":
        return 1
    total_memory = int(torch.cuda.get_device_properties(device).total_memory)
    input_bytes = min(total_memory // _GPU_MEMORY_PER_INPUT_BYTE, _MAX_INPUT_BYTES)
    return max(1, min(input_bytes // view_bytes, _MAX_VIEWS))


def compute_probabilities[Key](
    model: nn.Module, clips: Iterable[tuple[Key, Tensor]], device: torch.device
) -> Iterator[tuple[Key, NDArray[np.float64]]]:
    """For each key and its views [V, ...], in order: the key and the softmax of the views' mean logits.

    Every forward pass is in float32 and has one shape. Kernels are chosen by shape and round differently,
    so a clip's score would otherwise depend on the batch that it came in, and so on the number of ranks.
    """
    pending_clips: deque[tuple[Key, int]] = deque()

    def iterate_views() -> Iterator[Tensor]:
        for key, views in clips:
            pending_clips.append((key, len(views)))
            yield from views

    clip_logits: list[Tensor] = []
    for inputs, view_count in _fill_passes(iterate_views(), device):
        for view_logits in run_forward_pass(model, inputs, view_count):
            clip_logits.append(view_logits)
            key, expected_count = pending_clips[0]
            if len(clip_logits) == expected_count:
                yield key, torch.stack(clip_logits).mean(0).softmax(0).numpy()
                pending_clips.popleft()
                clip_logits.clear()


def _fill_passes(views: Iterable[Tensor], device: torch.device) -> Iterator[tuple[Tensor, int]]:
    """The input of each pass, and how many of its rows are new. One buffer serves all passes."""
    inputs = None
    view_count = 0
    for view in views:
        if inputs is None:
            shape = (count_views_per_pass(view.nbytes, device), *view.shape)
            inputs = torch.empty_strided(shape, (view.numel(), *view.stride()), dtype=view.dtype, device=device).zero_()
        inputs[view_count] = view
        view_count += 1
        if view_count == len(inputs):
            yield inputs, view_count
            view_count = 0
    if inputs is not None and view_count:
        yield inputs, view_count


def run_forward_pass(model: nn.Module, inputs: Tensor, view_count: int) -> Tensor:
    with torch.no_grad(), enforce_float32(inputs.device), set_cudnn_benchmark(False):
        logits: Tensor = model(inputs)[:view_count].cpu().double()
    if not logits.isfinite().all():
        raise UsageError("The model gives scores that are not finite. Train it again with a lower lr.")
    return logits
