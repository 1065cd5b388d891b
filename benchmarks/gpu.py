"""Loading and training on a GPU: `gpu.py loading|training DATASET FRAMES`. Without a GPU it runs briefly on the CPU.

FRAMES holds the dataset's JPEGs as files, in one directory for each clip id, as `vidprep export` writes them.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import time
import warnings
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from measure import CORES, Row, print_table
from training import create_mmaction2_step

import vidprep
from vidprep.loaders import ClipLoader
from vidprep.loaders.dali import DaliBackend
from vidprep.loaders.selection import is_dali_installed
from vidprep.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from vidprep.trainer.config import Config
from vidprep.trainer.distributed import DistributedContext
from vidprep.trainer.loop import TrainingRun
from vidprep.trainer.optimiser import choose_compute_dtype
from vidprep.trainer.signals import StopState

HAS_GPU = torch.cuda.is_available()
HAS_DALI = is_dali_installed()
HAS_MMACTION2 = bool(find_spec("mmaction"))
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
DTYPE = choose_compute_dtype(Config(), DEVICE)
BATCH_SIZES = (16, 64) if HAS_GPU else (4,)
WINDOW_COUNT = 3 if HAS_GPU else 1
WINDOW_SECONDS = 0.5 if HAS_GPU else 0.01
# Changes to `DaliSettings`, so that a run on another GPU shows whether the defaults suit it.
DALI_ALTERNATIVES = {
    "one image for each frame": {"max_strip_frames": 1},
    "one image for every clip (inexact edge rows)": {"joins_edge_rows": True},
    "no hardware decoder": {"hardware_decoder_load": 0.0},
    "GPU Huffman decoding": {"hardware_decoder_load": 0.0, "gpu_huffman_threshold": 0},
    "hw_decoder_load=0.65": {"hardware_decoder_load": 0.65},
    "only the crop's columns decoded": {"decodes_columns": True},
    "one pipeline": {"pipeline_count": 1},
}


class ClockReading(NamedTuple):
    wall_seconds: float
    # Of this process and its workers.
    cpu_seconds: float


def read_clocks():
    """Wait for the device's queued work, and then read the clocks."""
    if HAS_GPU:
        torch.cuda.current_stream().synchronize()
    cpu_seconds = time.process_time()
    for child in multiprocessing.active_children():
        user_ticks, system_ticks = Path(f"/proc/{child.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        cpu_seconds += (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")
    return ClockReading(time.perf_counter(), cpu_seconds)


def measure_row(name, run_once, window_count=WINDOW_COUNT):
    """Clips per second in consecutive time windows, after a warm-up. `run_once` returns how many clips it handled."""
    run_once()
    row = Row(name)
    first_start = start = read_clocks()
    for _ in range(window_count):
        clip_count = 0
        while time.perf_counter() - start.wall_seconds < WINDOW_SECONDS or not clip_count:
            clip_count += run_once()
        end = read_clocks()
        row.runs.append(clip_count / (end.wall_seconds - start.wall_seconds))
        start = end
    busy_cores = (end.cpu_seconds - first_start.cpu_seconds) / (end.wall_seconds - first_start.wall_seconds)
    row.notes["CPU cores busy"] = f"{busy_cores:.1f}"
    return row


def measure_batches(name, batches, group_size=4, window_count=WINDOW_COUNT):
    """`group_size` is how many batches arrive together, as from a DataLoader's workers."""

    def take_group():
        return sum(map(len, itertools.islice(batches, group_size)))

    with closing(batches):
        if HAS_GPU:
            take_group()  # Builds the pipelines.
            take_group()  # Drains the queue that filled meanwhile.
        return measure_row(name, take_group, window_count)


def generate_vidprep_batches(dataset, batch_size, backend, **settings):
    default_settings = DaliBackend.settings
    DaliBackend.settings = replace(default_settings, **settings)
    try:
        loader = ClipLoader(
            dataset, "train", batch_size, flip=True, backend=backend, device=DEVICE, dtype=DTYPE, channels_last=True
        )
        while True:
            yield from (batch["video"] for batch in loader)
    finally:
        DaliBackend.settings = default_settings


def generate_mmaction2_batches(directories, batch_size):
    """uint8 batches are pinned, copied and then normalised on the device, as its data preprocessor does."""
    from peers.frame_loaders import mmaction2, stack_inputs

    clips = mmaction2(directories, train=True)
    # A single very long epoch avoids restarting the workers.
    sampler = torch.utils.data.RandomSampler(clips, num_samples=10**9)
    loader = torch.utils.data.DataLoader(
        clips,
        batch_size,
        sampler=sampler,
        num_workers=CORES,
        collate_fn=stack_inputs,
        pin_memory=HAS_GPU,
        multiprocessing_context="fork",
    )
    mean, std = 255 * torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=DEVICE).view(2, 3, 1, 1)
    for video in loader:
        yield (video.to(DEVICE, non_blocking=True) - mean) / std


def measure_plain_dali(directories, batch_size):
    """With the best of its thread counts and hardware decoder loads."""
    from peers import plain_dali

    generate = partial(plain_dali.generate_batches, plain_dali.plan_frames(directories), batch_size, DEVICE)
    choices = [(CORES, 0.0)]
    if HAS_GPU:
        choices += [(CORES, 0.65), (max(1, CORES // 2), 0.65), (max(1, CORES // 2), 0.85), (max(1, CORES // 4), 1.0)]
    thread_count, decoder_load = max(
        choices, key=lambda choice: measure_batches("", generate(*choice), window_count=1).median
    )
    name = f"Plain DALI, {thread_count} threads, hw_decoder_load={decoder_load}"
    return measure_batches(name, generate(thread_count, decoder_load))


def compare_loading(dataset, frames, batch_size):
    directories = [frames / clip.id for clip in dataset.clips("train")]
    generate = partial(generate_vidprep_batches, dataset, batch_size)
    rows = []
    if HAS_DALI:
        rows += [
            measure_batches("vidprep, dali backend", generate("dali")),
            measure_plain_dali(directories, batch_size),
        ]
    rows.append(measure_batches("vidprep, cpu backend", generate("cpu")))
    if HAS_MMACTION2:
        batches = generate_mmaction2_batches(directories, batch_size)
        rows.append(measure_batches(f"MMAction2, {CORES} workers", batches, group_size=CORES))
    if HAS_DALI:
        for name, settings in DALI_ALTERNATIVES.items():
            rows.append(measure_batches(f"dali backend with {name}", generate("dali", **settings)))
    print_table(f"Training batches of {batch_size} clips", "clips/s", rows)


def repeat_step(run_step, batch):
    """Two steps, and then a wait, so that the host cannot queue work far beyond the end of a time window."""
    run_step(batch["video"], batch["label"])
    first_step_done = torch.cuda.current_stream().record_event() if HAS_GPU else None
    run_step(batch["video"], batch["label"])
    if first_step_done:
        first_step_done.synchronize()
    return 2 * len(batch["label"])


def measure_run(run, name, batch):
    """The step alone on one batch, and the trainer's loop over whole epochs."""
    epochs = itertools.count()

    def train_epoch():
        run.train_epoch(next(epochs), StopState())
        return len(run.loader) * run.config.batch_size

    run_step = partial(run.stepper.run_step, learning_rate=run.config.lr)
    step_row = measure_row(name, partial(repeat_step, run_step, batch))
    step_row.notes["CUDA graph"] = "yes" if run.stepper.uses_cuda_graph else "no"
    epoch_row = measure_row(f"The same end to end, {run.loader.backend} backend", train_epoch)
    epoch_row.notes["Share of the step's rate"] = f"{epoch_row.median / step_row.median:.1%}"
    return [step_row, epoch_row]


def compare_training(dataset, batch_size, is_compile_timed):
    def create_run(**settings):
        size = 224 if HAS_GPU else 32
        config = Config(pretrained=False, size=size, batch_size=batch_size, lr=1e-4, flip=True, **settings)
        return TrainingRun(config, dataset, None, DistributedContext(DEVICE))

    run = create_run()
    batch = next(iter(run.loader))
    rows = measure_run(run, "vidprep's P-TSM step", batch)
    release_memory()
    run.stepper.capture_cuda_graph()
    if run.stepper.uses_cuda_graph:
        rows += measure_run(run, "vidprep's step in a CUDA graph", batch)
    del run
    peer_memory_formats = (torch.contiguous_format, torch.channels_last) if HAS_MMACTION2 else ()
    for memory_format in peer_memory_formats:
        release_memory()
        frames = batch["video"].flatten(0, 1).contiguous(memory_format=memory_format)
        peer_batch = batch | {"video": frames.view(batch["video"].shape)}
        run_step = create_mmaction2_step(len(dataset.classes), DEVICE, DTYPE, memory_format)
        name = f"MMAction2's TSM step, autocast, {str(memory_format).removeprefix('torch.')}"
        rows.append(measure_row(name, partial(repeat_step, run_step, peer_batch)))
    if is_compile_timed:
        release_memory()
        torch.compiler.reset()  # Otherwise a second batch size would be compiled with dynamic shapes.
        rows += measure_run(create_run(compile=True), "vidprep's step, compile=true", batch)
    print_table(f"Training ResNet-50 on batches of {batch_size} clips", "clips/s", rows)


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("loading", "training"))
    parser.add_argument("dataset", type=vidprep.open_dataset)
    parser.add_argument("frames", type=Path)
    parser.add_argument("--compile", action="store_true", help="also time the step with compile=true")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=BATCH_SIZES)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name, is_installed in (("DALI", HAS_DALI), ("MMAction2", HAS_MMACTION2)):
        if not is_installed:
            print(f"{name} is not installed, so its rows are left out.")
    for batch_size in args.batch_sizes:
        try:
            if args.part == "loading":
                compare_loading(args.dataset, args.frames, batch_size)
            else:
                compare_training(args.dataset, batch_size, args.compile)
        except torch.OutOfMemoryError:
            print(f"\nA batch of {batch_size} clips does not fit in this GPU's memory, so {args.part} is not timed.")
        release_memory()


if __name__ == "__main__":
    main()
