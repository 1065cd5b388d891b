"""Check that an exported model computes what the torch network does."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vidprep.errors import UsageError
from vidprep.inference import InputSpec, Model
from vidprep.trainer.forward_batches import run_forward_pass

_MAX_PROBABILITY_DIFFERENCE = 0.01
# Probabilities hide an error if they are saturated, or if all logits are small, so the logits are compared too.
# This is a fraction of the largest logit. Rounding in float32 gives about 1e-6.
_MAX_RELATIVE_LOGIT_DIFFERENCE = 1e-3
# For each test view, how much its frames differ, in standard deviations of the pixels.
_MOTION_AMPLITUDES = (0.05, 0.2, 0.5, 1.0)
_TEXTURE_CELL_COUNT = 7


def verify_export(network: nn.Module, exported_model: Model) -> float:
    """Return the largest difference between their probabilities, or raise an error if the models disagree."""
    views = generate_test_views(exported_model.input_spec)
    expected_logits = torch.cat([run_forward_pass(network, view[None], 1) for view in views])
    batches = views.split([1, len(views) - 1])  # Neither has the batch size that was traced.
    try:
        outputs = [exported_model.compute_logits(batch.numpy()) for batch in batches]
    except Exception as error:  # ONNX Runtime's exceptions have no common base class.
        raise UsageError(
            f"The exported network does not run, so no file was written: {error}\n"
            "The network must accept any batch size. Change it, or predict with the .pt file."
        ) from error
    logits = torch.cat([torch.from_numpy(output) for output in outputs]).double()

    probability_difference = float((logits.softmax(1) - expected_logits.softmax(1)).abs().max())
    logit_difference = float((logits - expected_logits).abs().max())
    max_logit_difference = _MAX_RELATIVE_LOGIT_DIFFERENCE * float(expected_logits.abs().max())
    if probability_difference <= _MAX_PROBABILITY_DIFFERENCE and logit_difference <= max_logit_difference:
        return probability_difference
    raise UsageError(
        f"The exported network differs from torch, so no file was written. Probabilities differ by "
        f"{probability_difference:.2g} (the limit is {_MAX_PROBABILITY_DIFFERENCE}), and logits by "
        f"{logit_difference:.2g} (the limit is {max_logit_difference:.2g}). A network must be deterministic in "
        "evaluation mode, and score each view independently. Change it, or predict with the .pt file."
    )


def generate_test_views(input_spec: InputSpec) -> Tensor:
    """Smooth textures that change in every frame, so that the result depends on the order of frames and on crops."""
    generator = torch.Generator().manual_seed(0)
    frame_count = input_spec.segments * input_spec.frames_per_segment
    frame_size = input_spec.view_shape[2:]
    views = []
    for amplitude in _MOTION_AMPLITUDES:
        scene = torch.randn(1, 3, _TEXTURE_CELL_COUNT, _TEXTURE_CELL_COUNT, generator=generator)
        motion = torch.randn(frame_count, 3, _TEXTURE_CELL_COUNT, _TEXTURE_CELL_COUNT, generator=generator)
        frames = functional.interpolate(scene + amplitude * motion, frame_size, mode="bilinear")
        views.append(frames if input_spec.layout == "TCHW" else frames.transpose(0, 1))
    return torch.stack(views).contiguous()
