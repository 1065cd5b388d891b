"""Benchmarks of each job at its typical size and at ten times that size, on synthetic data. Each runs once."""

import json
import random
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import psutil
import simplejpeg
from building import add_tar_member, list_videos
from measure import VIDPREP, Row, measure_megabytes, print_table, run_command

import vidprep
from vidprep.builder.publish import publish_protocols
from vidprep.builder.workspace import open_workspace
from vidprep.dataset.index import Index
from vidprep.manifests.protocols import Protocol, SplitInputs

_FIRST_BATCH_PROGRAM = """
import json, resource, sys, time, torch, vidprep
from vidprep.loaders import ClipLoader

initial_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
start_time = time.perf_counter()
dataset = vidprep.open_dataset(sys.argv[1])
open_seconds = time.perf_counter() - start_time
next(iter(ClipLoader(dataset, "train", 16, backend="cpu", dtype=torch.uint8)))
first_batch_seconds = time.perf_counter() - start_time
added_megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kilobytes) / 1e3
print(json.dumps([open_seconds, first_batch_seconds, added_megabytes]))
"""


class ResourceUsage(NamedTuple):
    seconds: float
    peak_memory_megabytes: int  # The sum over the command's processes.
    peak_disk_megabytes: float  # The increase in the used space of the file system.


def run_benchmarks(dataset_directory, source, work_directory):
    scale_directory = work_directory / "scale"
    scale_directory.mkdir(exist_ok=True)
    _measure_large_indexes(dataset_directory, scale_directory)
    _measure_long_videos(dataset_directory, source, scale_directory)
    _measure_large_builds(dataset_directory, source, scale_directory)


def _measure_resource_usage(command, directory):
    """Run `command`, and sample its memory and the usage of the file system that contains `directory`."""
    start_time = time.perf_counter()
    initial_disk_bytes = shutil.disk_usage(directory).used
    peak_disk_bytes = initial_disk_bytes
    peak_memory_bytes = 0
    parent = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while parent.poll() is None:
        with suppress(psutil.Error):
            memory_bytes = sum(process.memory_info().rss for process in (parent, *parent.children(recursive=True)))
            peak_memory_bytes = max(peak_memory_bytes, memory_bytes)
        peak_disk_bytes = max(peak_disk_bytes, shutil.disk_usage(directory).used)
        time.sleep(0.05)
    assert parent.returncode == 0, f"{command} exited with status {parent.returncode}"
    return ResourceUsage(
        seconds=time.perf_counter() - start_time,
        peak_memory_megabytes=round(peak_memory_bytes / 1e6),
        peak_disk_megabytes=(peak_disk_bytes - initial_disk_bytes) / 1e6,
    )


def _encode_thumbnails(dataset):
    """Return 10 frames of each clip, as JPEGs of 64 x 36."""
    jpegs = []
    for clip in dataset.clips():
        for frame in dataset.read_frames(clip.id, range(0, 40, 4)):
            thumbnail = cv2.resize(frame, (64, 36), interpolation=cv2.INTER_AREA)
            jpegs.append(simplejpeg.encode_jpeg(thumbnail, quality=50, colorsubsampling="420"))
    return jpegs


def _write_clip_archive(path, clip_count, jpegs):
    """Write a tar of Motion-JPEG clips, each a different random sample of 40 of `jpegs`."""
    partial_path = path.with_suffix(".partial")
    with tarfile.open(partial_path, "w", format=tarfile.GNU_FORMAT) as archive:
        for clip_index in range(clip_count):
            video = b"".join(random.Random(clip_index).sample(jpegs, 40))
            add_tar_member(archive, f"class{clip_index % 174}/{clip_index}.mjpeg", video)
    partial_path.rename(path)


def _measure_build(name, clip_count, arguments, work_directory):
    output_directory = work_directory / "out"
    shutil.rmtree(output_directory, ignore_errors=True)
    usage = _measure_resource_usage([VIDPREP, "build", *arguments, "--out", output_directory], work_directory)
    notes = {
        "ms a clip": f"{1000 * usage.seconds / clip_count:.2f}",
        "Memory of all processes, MB": usage.peak_memory_megabytes,
        "Peak disk over the result": f"{usage.peak_disk_megabytes / measure_megabytes(output_directory):.2f}x",
    }
    shutil.rmtree(output_directory)
    return Row(name, [usage.seconds], notes)


def _measure_large_builds(dataset_directory, source, work_directory):
    jpegs = _encode_thumbnails(vidprep.open_dataset(dataset_directory))
    archives = {clip_count: work_directory / f"{clip_count}.tar" for clip_count in (10_850, 108_499)}
    for clip_count, archive in archives.items():
        if not archive.exists():
            _write_clip_archive(archive, clip_count, jpegs)
    rows = [_measure_build("Hockey", 1000, ["hockey", source], work_directory)]
    for clip_count, archive in archives.items():
        rows.append(_measure_build(f"{clip_count:,} small clips", clip_count, ["folder", archive], work_directory))
    print_table("Builds", "seconds", rows, compare=False)


def write_large_index(dataset_directory, clip_count, output_directory):
    """Write a dataset of `clip_count` clips, whose index repeats the rows of the one in `dataset_directory`."""
    dataset = vidprep.open_dataset(dataset_directory)
    clip_ids = [f"some_class_name/{clip_index:011}_000010_000020" for clip_index in range(clip_count)]
    placeholder_rows = [dataset.index.rows[0].item()] * clip_count
    index = replace(Index.from_rows(clip_ids, placeholder_rows), rows=np.resize(dataset.index.rows, clip_count))
    labels = dict(zip(clip_ids, index.rows["label"].tolist(), strict=True))
    groups = {clip_id: clip_id for clip_id in clip_ids}
    split_inputs = SplitInputs(dataset.classes, labels, groups)
    protocols = {"all": Protocol(dict.fromkeys(clip_ids, "train"))}
    with open_workspace(output_directory) as workspace:
        publish_protocols(workspace, dataset.description, index, split_inputs, protocols, None)
    shutil.copytree(dataset_directory / "shards", output_directory / "shards")


def _measure_large_indexes(dataset_directory, work_directory):
    rows = []
    for clip_count in (100_000, 1_000_000):
        large_dataset = work_directory / f"index-{clip_count}"
        if not large_dataset.exists():
            write_large_index(dataset_directory, clip_count, large_dataset)
        result = run_command([sys.executable, "-c", _FIRST_BATCH_PROGRAM, large_dataset])
        open_seconds, first_batch_seconds, added_megabytes = json.loads(result.output_lines[-1])
        notes = {
            "To the first batch, s": f"{first_batch_seconds:.2f}",
            "Memory above torch, batches included, MB": round(added_megabytes),
        }
        rows.append(Row(f"{clip_count:,} clips", [open_seconds], notes))
    print_table("Opening an index", "seconds", rows, compare=False)


def _write_long_videos(source, directory):
    """Concatenate Hockey clips into 6.mp4, 6 minutes of H.264 at 320 x 256, and repeat that 10 times in 60.mp4."""
    (directory / "list.txt").write_text("".join(f"file '{video}'\n" for video in list_videos(source)[::4]))
    encoder_options = "-an -vf scale=320:256,setpts=N/25/TB -frames:v 9000 -c:v libx264 -preset veryfast"
    concatenate_arguments = f"-safe 0 -f concat -i list.txt {encoder_options} 6.mp4"
    repeat_arguments = "-stream_loop 9 -i 6.mp4 -c copy 60.mp4"
    for arguments in (concatenate_arguments, repeat_arguments):
        subprocess.run(["ffmpeg", "-v", "fatal", "-y", *arguments.split()], cwd=directory, check=True)


def _measure_long_videos(dataset_directory, source, work_directory):
    run_directory = work_directory / "run"
    output_directory = work_directory / "out"
    cut_list = work_directory / "cuts.csv"
    if not (work_directory / "60.mp4").exists():
        _write_long_videos(source, work_directory)
    # The demo model is small, so `predict` mostly measures decoding and preprocessing.
    run_command([VIDPREP, "train", "demo", "epochs=0", "--data", dataset_directory, "--out", run_directory])
    rows = []
    for minutes in (6, 60):
        video = work_directory / f"{minutes}.mp4"
        cut_list.write_text(f"video,label,start,end\n{video.name},fight,0:10,0:20\n")
        cut_options = ["--annotations", cut_list, "--background", "calm", "--clip-seconds", 5]
        commands = {
            "Cutting 5 s clips": [VIDPREP, "build", "folder", video, *cut_options, "--out", output_directory],
            "predict": [VIDPREP, "predict", run_directory, video, "--window", 5, "--out", output_directory],
            "Floor: ffmpeg only decoding": ["ffmpeg", "-v", "fatal", "-threads", 1, "-i", video, "-f", "null", "-"],
        }
        for name, command in commands.items():
            shutil.rmtree(output_directory, ignore_errors=True)
            usage = _measure_resource_usage(command, work_directory)
            notes = {"Memory of all processes, MB": usage.peak_memory_megabytes}
            rows.append(Row(f"{name}, {minutes} minutes", [usage.seconds], notes))
    print_table("A long video", "seconds", sorted(rows, key=lambda row: row.name), compare=False)
