"""Benchmarks of the remaining commands and public functions on Hockey, each beside a peer or a lower bound."""

import os
import shutil
import sys
import warnings
from functools import partial
from typing import NamedTuple

import cv2
import torch
from building import list_videos
from measure import CORES, VIDPREP, measure_seconds, print_table, run_alternately, run_command
from peers import stock_webdataset
from streaming import create_mmaction2_loader, create_vidprep_loader, print_loader_comparison
from torch.utils.data import DataLoader

import vidprep
from vidprep.loaders import ClipDataset, as_webdataset, video_windows

# The lower bound for `eval` and `predict`: the imports, and one forward pass for each clip or two for each window.
_FORWARD_PASS_PROGRAM = """
import sys, timm, torch
pass_count = int(sys.argv[1])
model = timm.create_model("resnet18").eval().to(memory_format=torch.channels_last)
with torch.no_grad():
    for _ in range(pass_count):
        model(torch.zeros(8, 3, 112, 112))
"""


class Baseline(NamedTuple):
    """A command that does only the unavoidable part of a vidprep command's work."""

    description: str
    command: list


def run_benchmarks(dataset_directory, frames_directory, source, work_directory, rounds):
    warnings.simplefilter("ignore")
    videos = list_videos(source)
    _compare_commands(dataset_directory, frames_directory, videos[0], work_directory / "commands", rounds)
    _compare_loading_apis(dataset_directory, frames_directory, rounds)
    _compare_reading_apis(dataset_directory, frames_directory, videos[::10], rounds)


def _create_python_baseline(description, program, *arguments):
    return Baseline(description, [sys.executable, "-c", program, *arguments])


def _compare_commands(dataset_directory, frames_directory, video, dataset_copy, rounds):
    run_directory = dataset_copy / "run"
    export_directory = dataset_copy / "frames"
    shutil.rmtree(dataset_copy, ignore_errors=True)
    shutil.copytree(dataset_directory, dataset_copy, copy_function=os.link)
    run_command(
        [VIDPREP, "train", "quick", "pretrained=false", "epochs=0", "--data", dataset_copy, "--out", run_directory]
    )

    start_python = _create_python_baseline("starting Python", "pass")
    import_torch = _create_python_baseline("importing torch", "import torch")
    import_sklearn = _create_python_baseline("importing scikit-learn", "import sklearn.model_selection")
    import_opencv_and_jinja = _create_python_baseline("importing OpenCV and Jinja", "import cv2, jinja2")
    forward_100_times = _create_python_baseline("the bare network, 100 times", _FORWARD_PASS_PROGRAM, 100)
    forward_twice = _create_python_baseline("the bare network, twice", _FORWARD_PASS_PROGRAM, 2)
    hash_shards = Baseline("openssl sha256", ["openssl", "sha256", *dataset_directory.glob("shards/*")])
    copy_frames = Baseline("cp -r of as many frames", ["cp", "-r", frames_directory, export_directory])
    cases = {
        "--help": ([], start_python),
        "info": ([dataset_copy], start_python),
        "verify": ([dataset_copy], hash_shards),
        "split": ([dataset_copy, "--folds", 5], import_sklearn),
        "report": ([dataset_copy], import_opencv_and_jinja),
        "preview": ([dataset_copy], import_torch),
        "export": ([dataset_copy, "--out", export_directory], copy_frames),
        "eval": ([run_directory, "--data", dataset_copy], forward_100_times),
        "predict": ([run_directory, video, "--out", dataset_copy], forward_twice),
        "compare": ([run_directory], import_torch),
    }

    def time_command(command):
        shutil.rmtree(export_directory, ignore_errors=True)
        return run_command(command).seconds, {}

    benchmarks = {}
    for command_name, (arguments, baseline) in cases.items():
        benchmarks[f"vidprep {command_name}"] = partial(time_command, [VIDPREP, command_name, *arguments])
        benchmarks[f"Floor: {baseline.description}"] = partial(time_command, baseline.command)
    print_table("Other commands", "seconds", run_alternately(benchmarks, rounds), compare=False)


def _start_data_loader(torch_dataset, **options):
    """Return a `DataLoader` whose workers are already running."""
    loader = DataLoader(torch_dataset, batch_size=16, num_workers=CORES, persistent_workers=True, **options)
    next(iter(loader))
    return loader


def _compare_loading_apis(dataset_directory, frames_directory, rounds):
    dataset = vidprep.open_dataset(dataset_directory)
    shard_paths = sorted(map(str, dataset_directory.glob("shards/train-*")))
    loaders = {
        "ClipLoader": create_vidprep_loader(dataset),
        "ClipDataset": _start_data_loader(ClipDataset(dataset, "train", dtype=torch.uint8), shuffle=True),
        "as_webdataset": _start_data_loader(as_webdataset(dataset, "train", dtype=torch.uint8)),
        "MMAction2": create_mmaction2_loader([frames_directory / clip.id for clip in dataset.clips("train")]),
        "stock webdataset": stock_webdataset.data_loader(shard_paths, CORES),
    }
    print_loader_comparison("Each way to load", loaders, rounds)


def _time_milliseconds(action):
    return 1000 * measure_seconds(action), {}


def _compare_reading_apis(dataset_directory, frames_directory, videos, rounds):
    dataset = vidprep.open_dataset(dataset_directory)
    clip_ids = [clip.id for clip in dataset.clips("train")[:100]]

    def open_and_list_clips():
        vidprep.open_dataset(dataset_directory).clips()

    def read_stored_frames():
        for clip_id in clip_ids:
            dataset.read_frames(clip_id)

    def read_jpeg_files():
        for clip_id in clip_ids:
            for file in (frames_directory / clip_id).iterdir():
                assert cv2.imread(file) is not None, f"OpenCV cannot read {file}"

    def read_video_windows():
        for video in videos:
            for window in video_windows(video, 1):
                window.video()

    def decode_with_opencv():
        for video in videos:
            capture = cv2.VideoCapture(str(video), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
            has_frame = True
            while has_frame:
                has_frame, _ = capture.read()

    actions = {
        "open_dataset, then clips": open_and_list_clips,
        "read_frames": read_stored_frames,
        "Peer: cv2.imread": read_jpeg_files,
        "video_windows": read_video_windows,
        "Floor: OpenCV only decoding": decode_with_opencv,
    }
    benchmarks = {name: partial(_time_milliseconds, action) for name, action in actions.items()}
    print_table("Other calls, on 100 clips", "milliseconds", run_alternately(benchmarks, rounds), compare=False)
