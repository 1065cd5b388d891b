"""A CPU training step of ResNet-50 on 4 clips of 8 x 224 x 224. Each run is a new process: `training.py KIND`."""

import json
import os
import sys
from functools import partial

from measure import measure_seconds, print_table, run_alternately, run_command

CLIP_COUNT, STEP_COUNT = 4, 3
KINDS = {
    "vidprep, ptsm": "ptsm",
    "MMAction2's TSM, float32": "mmaction2",
    "MMAction2's TSM, autocast": "mmaction2-autocast",
    "vidprep, tsn (no shifts)": "tsn",
    "vidprep, tpenet": "tpenet",
}


def compare_training_steps(rounds):
    def measure_in_subprocess(kind):
        # The `vidprep` command enables huge pages, so the peer gets them too.
        _, peak_megabytes, output_lines = run_command(
            [sys.executable, __file__, kind], env=os.environ | {"THP_MEM_ALLOC_ENABLE": "1"}
        )
        return json.loads(output_lines[-1]), {"Peak memory, MB": round(peak_megabytes)}

    measurements = {title: partial(measure_in_subprocess, kind) for title, kind in KINDS.items()}
    print_table("A training step", "clips/s", run_alternately(measurements, rounds))


def create_vidprep_step(model_name, device):
    """A function that takes one step on a batch."""
    from vidprep.trainer import create_model
    from vidprep.trainer.config import Config
    from vidprep.trainer.distributed import DistributedContext
    from vidprep.trainer.step import Stepper

    stepper = Stepper(create_model(model_name, 2, pretrained=False), Config(), DistributedContext(device))
    return lambda video, labels: stepper.run_step(video, labels, 0.001)


def create_mmaction2_step(class_count, device, dtype, memory_format):
    """The same for MMAction2's TSM. On a GPU it also gets cuDNN's benchmark and the fused optimiser."""
    import torch
    from peers.mmaction_model import compute_logits, create_recognizer

    from vidprep.trainer.torch_flags import set_cudnn_benchmark

    model = create_recognizer(class_count).to(device, memory_format=memory_format).train()
    optimiser = torch.optim.SGD(model.parameters(), 1e-4, 0.9, weight_decay=5e-4, fused=device.type == "cuda")

    def run_step(video, labels):
        optimiser.zero_grad()
        with set_cudnn_benchmark(True):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = torch.nn.functional.cross_entropy(compute_logits(model, video), labels)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 20)
        optimiser.step()

    return run_step


def measure_step_rate(kind):
    import torch

    device = torch.device("cpu")
    if kind.startswith("mmaction2"):
        dtype = torch.bfloat16 if kind.endswith("autocast") else torch.float32
        run_step = create_mmaction2_step(2, device, dtype, torch.contiguous_format)
    else:
        run_step = create_vidprep_step(kind, device)
    video = torch.randn(CLIP_COUNT, 8, 3, 224, 224)
    labels = torch.arange(CLIP_COUNT) % 2
    run_step(video, labels)
    return CLIP_COUNT * STEP_COUNT / measure_seconds(lambda: [run_step(video, labels) for _ in range(STEP_COUNT)])


if __name__ == "__main__":
    print(json.dumps(measure_step_rate(sys.argv[1])))
