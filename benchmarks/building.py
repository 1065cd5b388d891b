"""Benchmarks of building, timed as whole commands.

A command factory is a function that takes an output directory and returns the command that writes to it.
"""

import io
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
import simplejpeg
from av.video.reformatter import Interpolation
from measure import VIDPREP, format_psnr, measure_megabytes, print_table, run_alternately, run_command
from PIL import Image

import vidprep

PEERS_DIRECTORY = Path(__file__).parent / "peers"
_PSNR_FRAME_COUNT = 20
_NO_AUDIT_PROGRAM = """
import dataclasses, vidprep.cli
from vidprep.manifests.recipes import RECIPES
RECIPES["hockey"] = dataclasses.replace(RECIPES["hockey"], audit=False)
vidprep.cli.main()
"""
_ARCHIVE_COMMANDS = {"zip": "zip -qr", "tar.gz": "tar czf", "7z": "7z a -mx1 -bso0"}


class SyntheticSource(NamedTuple):
    clip_count: int
    frame_count: int
    size: tuple[int, int]  # (width, height)
    encoder_options: str
    container: str = "mp4"


_H264_OPTIONS = "-c:v libx264 -preset veryfast -crf 23 -pix_fmt yuv420p"
SYNTHETIC_SOURCES = {
    # The format of RWF-2000.
    "720p Motion-JPEG": SyntheticSource(80, 150, (1280, 720), "-c:v mjpeg -q:v 7 -pix_fmt yuvj420p", container="avi"),
    "1080p H.264": SyntheticSource(8, 150, (1920, 1080), _H264_OPTIONS),
    "4K H.264": SyntheticSource(4, 60, (3840, 2160), _H264_OPTIONS),
    "480p H.264": SyntheticSource(24, 150, (640, 480), _H264_OPTIONS),
    # The colour space of most web video.
    "360p H.264 in BT.709": SyntheticSource(40, 150, (640, 360), f"-colorspace bt709 {_H264_OPTIONS}"),
    "portrait H.264": SyntheticSource(8, 150, (1080, 1920), _H264_OPTIONS),
    "long H.264 clips": SyntheticSource(2, 6000, (320, 240), _H264_OPTIONS),
}


def decode_reference_frames(video, size, count=None):
    """Return the reference for PSNR: FFmpeg's most accurate RGB conversion, resized with Pillow's Lanczos filter."""
    interpolation = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    images = []
    with av.open(video) as container:
        for frame in islice(container.decode(video=0), count):
            pixels = frame.to_ndarray(format="rgb24", interpolation=interpolation)
            images.append(Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS))
    return np.stack(images)


def list_videos(directory):
    return sorted(file for file in directory.rglob("*") if file.suffix in (".avi", ".mp4"))


def _read_stored_frames(output_directory, video):
    """Read the frames of `video` from a vidprep dataset, or from a peer's frame directories."""
    if (output_directory / "dataset.json").exists():
        dataset = vidprep.open_dataset(output_directory)
        clip_id = next(clip.id for clip in dataset.clips() if Path(clip.id).name == video.stem)
        return dataset.read_frames(clip_id)
    return np.stack([Image.open(file) for file in sorted((output_directory / video.stem).iterdir())])


def measure_psnr(output_directory, videos):
    """Return the PSNR of the first frames of up to 10 evenly spaced videos."""
    pairs = []
    for video in videos[:: 1 + len(videos) // 10]:
        frames = _read_stored_frames(output_directory, video)[:_PSNR_FRAME_COUNT]
        _, height, width, _ = frames.shape
        pairs.append((frames, decode_reference_frames(video, (width, height), _PSNR_FRAME_COUNT)))
    return format_psnr(pairs)


def _time_build(create_command, output_directory):
    shutil.rmtree(output_directory, ignore_errors=True)
    os.sync()  # Keeps the previous command's write-back out of this measurement.
    result = run_command(create_command(output_directory))
    return result.seconds, {"Largest process, MB": round(result.peak_megabytes)}


def _compare_builds(title, command_factories, work_directory, rounds, psnr_source=None):
    """Time each command, print the table, and return the output directories, which are kept.

    If `psnr_source` is the directory of source videos, the table also has the PSNR and the size of each output.
    """
    output_directories = {name: work_directory / str(index) for index, name in enumerate(command_factories)}
    benchmarks = {
        name: partial(_time_build, create_command, output_directories[name])
        for name, create_command in command_factories.items()
    }
    rows = run_alternately(benchmarks, rounds)
    if psnr_source is not None:
        videos = list_videos(psnr_source)
        for row in rows:
            row.notes["PSNR, dB"] = measure_psnr(output_directories[row.name], videos)
            row.notes["Size, MB"] = round(measure_megabytes(output_directories[row.name]))
    print_table(title, "seconds", rows)
    return list(output_directories.values())


def _assert_identical_datasets(directories):
    descriptions = {(directory / "dataset.json").read_bytes() for directory in directories}
    assert len(descriptions) == 1, f"dataset.json differs between {directories}"


def _create_build_factory(*arguments, program=(VIDPREP,)):
    return lambda output_directory: [*program, "build", *arguments, "--out", output_directory]


def _create_peer_factory(script_name, source, *options):
    return lambda output_directory: [sys.executable, PEERS_DIRECTORY / script_name, source, output_directory, *options]


def compare_hockey_builds(source, work_directory, rounds):
    """The loading benchmarks read the first two outputs: vidprep's dataset and OpenCV's frame directories."""
    no_audit_program = [sys.executable, "-c", _NO_AUDIT_PROGRAM]
    factories = {
        "vidprep": _create_build_factory("hockey", source),
        "OpenCV loop": _create_peer_factory("opencv_loop.py", source, "linear"),
        "vidprep with no audit": _create_build_factory("hockey", source, program=no_audit_program),
        "ffmpeg, one process per clip": _create_peer_factory("ffmpeg_loop.py", source),
    }
    _compare_builds("Building Hockey", factories, work_directory / "hockey", rounds, psnr_source=source)


def _write_synthetic_source(spec, hockey_source, directory):
    """Write the clips that do not exist yet. Each is a 4 x 3 grid of Hockey clips, so that it has realistic detail."""
    hockey_videos = list_videos(hockey_source)
    width, height = spec.size
    filters = f"xstack=grid=4x3,crop=1280:720,scale={width}:{height},setsar=1"
    options = f"-filter_complex {filters} -an -frames:v {spec.frame_count} {spec.encoder_options} -f {spec.container}"
    for clip_index in range(spec.clip_count):
        class_name = "a" if clip_index % 2 == 0 else "b"
        path = directory / class_name / f"clip{clip_index}.{spec.container}"
        if path.exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        inputs = []
        for video in hockey_videos[clip_index::80][:12]:
            inputs += ["-stream_loop", "-1", "-i", video]
        partial_path = path.with_suffix(".partial")
        subprocess.run(["ffmpeg", "-v", "fatal", "-y", *inputs, *options.split(), partial_path], check=True)
        partial_path.rename(path)


def compare_synthetic_builds(codec_name, hockey_source, work_directory, rounds):
    """Print a table for each entry of SYNTHETIC_SOURCES whose name contains `codec_name`."""
    for name, spec in SYNTHETIC_SOURCES.items():
        if codec_name not in name:
            continue
        source = work_directory / f"source-{name.split()[0]}"
        _write_synthetic_source(spec, hockey_source, source)
        factories = {
            "vidprep": _create_build_factory("folder", source),
            "OpenCV loop, bilinear": _create_peer_factory("opencv_loop.py", source, "linear"),
        }
        if min(spec.size) >= 512:  # Bilinear interpolation aliases when it downscales by 2x or more.
            factories["OpenCV loop, area averaging"] = _create_peer_factory("opencv_loop.py", source, "area")
        _compare_builds(f"Building {name}", factories, work_directory / "synthetic", rounds, psnr_source=source)


def compare_archives_and_decoders(source, work_directory, rounds):
    _compare_archives(source, work_directory, rounds)
    _compare_decoders(source, work_directory, rounds)


def _compare_archives(source, work_directory, rounds):
    factories = {"from a folder": _create_build_factory("hockey", source)}
    for extension, archive_command in _ARCHIVE_COMMANDS.items():
        archive = work_directory / f"hockey.{extension}"
        if not archive.exists():
            subprocess.run([*archive_command.split(), archive, "."], cwd=source, check=True)
        factories[f"from a {extension}"] = _create_build_factory("hockey", archive)
    factories["Floor: 7z only testing it, on one core"] = lambda _: ["7z", "t", "-mmt1", work_directory / "hockey.7z"]
    output_root = work_directory / "archives"
    *datasets, _floor_output = _compare_builds("Building Hockey from archives", factories, output_root, rounds)
    _assert_identical_datasets(datasets)
    shutil.rmtree(output_root)


def _compare_decoders(source, work_directory, rounds):
    subset = work_directory / "tenth"
    subset.mkdir(exist_ok=True)
    for video in list_videos(source)[::10]:
        shutil.copy(video, subset)
    arguments = ["hockey", subset, "--allow-missing"]
    factories = {
        "av": _create_build_factory(*arguments, "--decoder", "av"),
        "decord": _create_build_factory(*arguments, "--decoder", "decord"),
        "ffmpeg": _create_build_factory(*arguments, "--decoder", "ffmpeg"),
        "av, video store": _create_build_factory(*arguments, "--store", "video"),
        "OpenCV loop": _create_peer_factory("opencv_loop.py", subset, "linear"),
        "ffmpeg, one process per clip": _create_peer_factory("ffmpeg_loop.py", subset),
    }
    output_root = work_directory / "decoders"
    _compare_builds("Building a tenth of Hockey with each decoder", factories, output_root, rounds, psnr_source=subset)
    shutil.rmtree(output_root)


def compare_ray_builds(source, work_directory, rounds):
    """Connecting to the cluster has a fixed cost, so a second job builds five copies of each clip."""
    from ray_cluster import RAY_ENVIRONMENT, start_two_nodes

    large_source = work_directory / "five-times"
    for copy_index, video in product(range(5), list_videos(source)):
        class_directory = large_source / video.name[:2]  # Hockey's file names start with "fi" or "no".
        class_directory.mkdir(parents=True, exist_ok=True)
        # Trailing zeros give each copy a different hash.
        (class_directory / f"{copy_index}-{video.name}").write_bytes(video.read_bytes() + bytes(copy_index))
    jobs = {"Hockey": ["hockey", source], "Hockey five times": ["folder", large_source]}
    output_root = work_directory / "ray"
    os.environ |= RAY_ENVIRONMENT
    with start_two_nodes() as cluster:
        for job_name, arguments in jobs.items():
            factories = {
                "local workers": _create_build_factory(*arguments),
                "two Ray nodes of one core": _create_build_factory(*arguments, "--ray", cluster.address),
            }
            datasets = _compare_builds(f"Building {job_name} on Ray", factories, output_root, rounds)
            _assert_identical_datasets(datasets)
    shutil.rmtree(output_root)
    shutil.rmtree(large_source)


def compare_sthv1_builds(hockey_dataset, work_directory, rounds):
    source = work_directory / "sthv1-source"
    if not (source / "something-something-v1-labels.csv").exists():
        source.mkdir(parents=True, exist_ok=True)
        _write_sthv1_archive(vidprep.open_dataset(hockey_dataset), source)
        _write_sthv1_lists(source)
    first_part = source / "20bn-something-something-v1-00"
    factories = {
        # The lists are shorter than the official ones, so the build needs --allow-missing.
        "vidprep": _create_build_factory("sthv1", first_part, "--allow-missing"),
        "tar, then webdataset with a member for each frame": _create_peer_factory("reshard.py", source, "frames"),
        "tar, then webdataset with a member for each clip": _create_peer_factory("reshard.py", source, "clips"),
    }
    output_root = work_directory / "sthv1"
    _compare_builds("Building 10,000 Something-Something stand-ins", factories, output_root, rounds)
    shutil.rmtree(output_root)


def add_tar_member(archive, name, content):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))


def _write_sthv1_archive(hockey, directory):
    """Write 10 crops of 176 x 100 from each Hockey clip, as JPEG frames in a multipart gzip tar."""
    split_command = f"gzip -1 | split -d -b 500M - {shlex.quote(str(directory))}/20bn-something-something-v1-"
    with (
        subprocess.Popen(split_command, shell=True, stdin=subprocess.PIPE) as process,
        tarfile.open(fileobj=process.stdin, mode="w|", format=tarfile.GNU_FORMAT) as archive,
    ):
        for clip_index, clip in enumerate(hockey.clips()):
            frames = [
                cv2.resize(frame, (185, 100), interpolation=cv2.INTER_AREA) for frame in hockey.read_frames(clip.id)
            ]
            for left in range(10):
                clip_id = 10 * clip_index + left + 1
                for frame_number, frame in enumerate(frames, start=1):
                    crop = frame[:, left : left + 176].copy()
                    jpeg = simplejpeg.encode_jpeg(crop, quality=75, colorsubsampling="420")
                    add_tar_member(archive, f"20bn-something-something-v1/{clip_id}/{frame_number:05}.jpg", jpeg)


def _write_sthv1_lists(directory):
    classes = [f"Doing thing {label}" for label in range(174)]
    labelled_rows = [f"{clip_id};{classes[clip_id % len(classes)]}" for clip_id in range(1, 9001)]
    lines_by_list = {
        "train": labelled_rows[:8000],
        "validation": labelled_rows[8000:],
        "test": [str(clip_id) for clip_id in range(9001, 10_001)],
        "labels": classes,  # Written last, because its existence marks the source as complete.
    }
    for list_name, lines in lines_by_list.items():
        (directory / f"something-something-v1-{list_name}.csv").write_text("\n".join(lines))
