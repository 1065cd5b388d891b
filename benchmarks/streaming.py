"""Loading with other stores, options and locations. A table's loaders alternate in one process, one epoch each."""

import functools
import os
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import http_server
import torch
from building import list_videos
from measure import CORES, VIDPREP, measure_megabytes, measure_seconds, print_table, run_alternately, run_command
from peers import stock_webdataset
from peers.frame_loaders import create_data_loader

import vidprep
from vidprep.loaders import ClipLoader


def iterate_videos(loader):
    return (batch["video"] if isinstance(batch, dict) else batch for batch in loader)


def measure_clips_per_second(loader):
    start = time.perf_counter()
    return sum(map(len, iterate_videos(loader))) / (time.perf_counter() - start)


def select_fastest_loader(create_loader, worker_counts=(CORES, 2 * CORES)):
    """A peer gets its fastest number of workers."""
    loaders = [create_loader(workers) for workers in worker_counts]
    for loader in loaders:
        next(iter(loader))
    return max(loaders, key=measure_clips_per_second)


def print_loader_comparison(title, loaders, rounds, notes=None, before=lambda: None):
    def run(name):
        before()
        return measure_clips_per_second(loaders[name]), (notes or {}).get(name, {})

    for loader in loaders.values():
        if isinstance(loader, ClipLoader):
            measure_clips_per_second(loader)  # The peers were warmed up while their worker count was chosen.
    print_table(title, "clips/s", run_alternately({name: functools.partial(run, name) for name in loaders}, rounds))


def create_vidprep_loader(data, split="train", **options):
    return ClipLoader(data, split, **{"backend": "cpu", "dtype": torch.uint8} | options)


def create_mmaction2_loader(clips, train=True, **options):
    return select_fastest_loader(lambda workers: create_data_loader("mmaction2", clips, train, workers, **options))


def compare_loading_options(dataset, frames, source, work_directory, rounds):
    warnings.simplefilter("ignore")
    clip_ids = [clip.id for clip in vidprep.open_dataset(dataset).clips("train")]
    train_directories = [frames / clip_id for clip_id in clip_ids]
    peer_name = "MMAction2 on JPEG folders"

    video_dataset = work_directory / "video-store"
    run_command([VIDPREP, "build", "hockey", source, "--store", "video", "--out", video_dataset])
    source_videos = [video for video in list_videos(source) if video.stem in set(clip_ids)]
    loaders = {
        "vidprep, video store": create_vidprep_loader(video_dataset),
        "MMAction2 with decord on the videos": create_mmaction2_loader(source_videos),
        "vidprep, frame store": create_vidprep_loader(dataset),
    }
    sizes = {
        name: {"Size, MB": round(measure_megabytes(directory))}
        for name, directory in zip(loaders, (video_dataset, source, dataset), strict=True)
    }
    print_loader_comparison("The video store", loaders, rounds, sizes)

    test_directories = [frames / clip.id for clip in vidprep.open_dataset(dataset).clips("test", protocol="holdout")]
    loaders = {
        "vidprep": create_vidprep_loader(dataset, "test", protocol="holdout", views="accurate", batch_size=4),
        peer_name: create_mmaction2_loader(test_directories, train=False, batch_size=4, accurate=True),
    }
    assert {next(iterate_videos(loader)).numel() for loader in loaders.values()} == {4 * 6 * 8 * 3 * 256 * 256}
    print_loader_comparison("Evaluation, 2 clips x 3 crops", loaders, rounds)

    for title, options in {"16 segments": {"segments": 16}, "A batch of 1": {"batch_size": 1}}.items():
        print_loader_comparison(
            title,
            {
                "vidprep": create_vidprep_loader(dataset, **options),
                peer_name: create_mmaction2_loader(train_directories, **options),
            },
            rounds,
        )

    small_dataset = work_directory / "small"
    small_frames = work_directory / "small-frames"
    if not small_frames.exists():
        run_command([VIDPREP, "build", "hockey", source, "--short-side", 100, "--out", small_dataset])
        run_command([VIDPREP, "export", small_dataset, "--out", small_frames])
    small_directories = sorted(small_frames.glob("frames/*"))[: len(clip_ids)]
    print_loader_comparison(
        "100-pixel frames",
        {"vidprep": create_vidprep_loader(small_dataset), peer_name: create_mmaction2_loader(small_directories)},
        rounds,
    )

    evict_files = functools.partial(_evict_from_page_cache, [*dataset.glob("shards/*"), *frames.glob("*/*")])
    print_loader_comparison(
        "A cold page cache",
        {"vidprep": create_vidprep_loader(dataset), peer_name: create_mmaction2_loader(train_directories)},
        rounds,
        before=evict_files,
    )

    _compare_remote_loading(dataset, work_directory, rounds)
    _compare_resuming(dataset, rounds)


def _evict_from_page_cache(files):
    os.sync()
    for file in files:
        with open(file, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _compare_remote_loading(dataset, work_directory, rounds):
    command = [sys.executable, http_server.__file__, dataset, "0.03"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().strip()
        shards = [f"{url}/shards/{shard.name}" for shard in sorted(Path(dataset).glob("shards/train-*"))]
        stock_loader = select_fastest_loader(functools.partial(stock_webdataset.data_loader, shards))
        print_loader_comparison(
            "Remote, 30 ms a request, no cache",
            {"vidprep": create_vidprep_loader(url), "stock webdataset": stock_loader},
            rounds,
        )
        cache = work_directory / "cache"
        shutil.rmtree(cache, ignore_errors=True)
        cached_loader = create_vidprep_loader(vidprep.open_dataset(url, cache=cache))
        print_loader_comparison(
            "Remote, warm cache",
            {"vidprep, from its cache": cached_loader, "vidprep, local files": create_vidprep_loader(dataset)},
            rounds,
        )
        server.kill()  # The peer's workers keep the server's standard input open.


def _compare_resuming(dataset, rounds):
    def time_first_batch(epoch_fraction):
        loader = create_vidprep_loader(dataset)
        loader.load_state_dict(loader.state_dict() | {"position": 16 * int(epoch_fraction * len(loader))})
        batches = iter(loader)
        return 1000 * measure_seconds(lambda: next(batches)), {}

    benchmarks = {
        "At the start of an epoch": lambda: time_first_batch(0),
        "Resuming at 90%": lambda: time_first_batch(0.9),
    }
    print_table("Time to the first batch", "milliseconds", run_alternately(benchmarks, 10 * rounds))
