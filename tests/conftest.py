import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from gpu_check.loader_cases import GPU_PIXEL_TOLERANCE
from helpers import (
    PIXEL_TOLERANCE,
    build_folder_dataset,
    find_free_port,
    generate_texture,
    generate_tinted_frames,
    hash_files,
    is_listening,
    run_cli,
    train_tiny_model,
    wait_until,
    write_class_directories,
    write_distinct_copies,
    write_image,
    write_video,
)
from rtsp_server import RtspCamera, find_mediamtx

from vidprep.loaders import ClipLoader
from vidprep.storage import retries

REAL_DATA_DIRECTORY = Path(__file__).absolute().parents[2] / "shared" / "data"
# Tests connect only to loopback servers, with dummy credentials and with telemetry disabled.
os.environ |= {
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret-value",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="the number of seeds for each test that takes `seed`")


def pytest_generate_tests(metafunc):
    has_own_seeds = "seed" in str(metafunc.definition.own_markers)
    if "seed" in metafunc.fixturenames and not has_own_seeds:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    is_skip_forbidden = os.environ.get("CI") and REAL_DATA_DIRECTORY.is_dir() and not item.get_closest_marker("gpu")
    if report.skipped and is_skip_forbidden:
        report.outcome = "failed"
        report.longrepr = f"Only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def real_data_directory():
    if not REAL_DATA_DIRECTORY.is_dir():
        pytest.skip(f"the directory of real clips, {REAL_DATA_DIRECTORY}, does not exist")
    return REAL_DATA_DIRECTORY


@pytest.fixture(scope="session")
def ffmpeg_program():
    path = shutil.which("ffmpeg")
    if path is None:
        pytest.skip("the ffmpeg program is not installed")
    return path


@pytest.fixture
def camera(ffmpeg_program, tmp_path_factory):
    """A running `RtspCamera` that always shows red, at 10 fps with B-frames."""
    if not find_mediamtx():
        pytest.skip("the mediamtx program is not installed")
    directory = tmp_path_factory.mktemp("camera")
    options = {"crf": "18", "x264-params": "keyint=10:scenecut=0:b-adapt=0:bframes=2"}
    video_path = write_video(
        directory / "red.mp4", generate_tinted_frames("red", 7, 30), "libx264", fps=10, options=options
    )
    with RtspCamera(video_path, directory) as running_camera:
        yield running_camera


@pytest.fixture(scope="session")
def libarchive():
    try:
        import libarchive
    except (OSError, AttributeError, TypeError):
        pytest.skip("the libarchive library is not installed")
    return libarchive


@pytest.fixture(autouse=True)
def change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def source_directory(tmp_path_factory):
    """A source directory of two classes, each with six numbered videos. Tests must not modify it."""
    return write_class_directories(tmp_path_factory.mktemp("source") / "clips")


@pytest.fixture(scope="session")
def dataset_directory(source_directory, tmp_path_factory):
    """The directory of the dataset built from `source_directory`. Tests must not modify it."""
    output_directory = tmp_path_factory.mktemp("built") / "data"
    run_cli("build", "folder", source_directory, "--out", output_directory)
    return output_directory


@pytest.fixture(scope="session")
def hockey_directory(real_data_directory, tmp_path_factory):
    """The directory of a dataset built from 80 real Hockey clips."""
    output_directory = tmp_path_factory.mktemp("built") / "hockey"
    run_cli("build", "hockey", real_data_directory / "hockey", "--out", output_directory, "--allow-missing")
    return output_directory


@pytest.fixture(
    params=[
        ("cpu", "cpu"),
        ("dali", "cpu"),
        pytest.param(("cpu", "cuda"), marks=pytest.mark.gpu),
        pytest.param(("dali", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def loader_factory(request, monkeypatch):
    """A function that creates a `ClipLoader` of small uint8 batches, for each backend and device."""
    backend, device = request.param
    if backend == "dali":
        pytest.importorskip("nvidia.dali")
    if request.param == ("dali", "cuda"):
        for name, limit in GPU_PIXEL_TOLERANCE.items():
            monkeypatch.setitem(PIXEL_TOLERANCE, name, limit)
    defaults = {"backend": backend, "device": device, "dtype": torch.uint8, "size": 32, "batch_size": 4}

    def create_loader(data, split="train", **options):
        return ClipLoader(data, split, **(defaults | options))

    return create_loader


@pytest.fixture(scope="session")
def mixed_size_dataset(tmp_path_factory):
    """A dataset of 20 clips with different sizes, frame counts and JPEG encodings."""
    directory = tmp_path_factory.mktemp("shapes")
    sizes = itertools.cycle([(320, 256), (177, 100), (256, 455), (400, 222), (64, 48)])
    frame_counts = itertools.cycle([1, 7, 12])
    jpeg_variants = itertools.cycle([{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_blocks": 3}])
    greyscale_clip_number = 7
    for clip_number in range(20):
        class_name = "a" if clip_number % 2 == 0 else "b"
        size = next(sizes)
        jpeg_options = next(jpeg_variants)
        for frame_index in range(next(frame_counts)):
            image = generate_texture([clip_number, frame_index], size, cells=12)
            if clip_number == greyscale_clip_number:
                image = image[..., 0]
            path = directory / f"source/train/{class_name}/c{clip_number}/{frame_index}.jpg"
            write_image(path, image, **jpeg_options)
    return build_folder_dataset(directory / "source", output_directory=directory / "out")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The fsspec file system of a moto S3 server that has one bucket, named `bucket`.

    The server is the S3 endpoint of this process and its children.
    """
    import fsspec  # Imported lazily, because `make gpu-check` runs tests without the extras.

    port = find_free_port()
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
            wait_until(lambda: is_listening(port))
            filesystem = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
            filesystem.mkdir("bucket")
            yield filesystem
        finally:
            server.kill()


@pytest.fixture(scope="session")
def colour_dataset_directory(tmp_path_factory):
    """The directory of a dataset of 20 red and 20 blue clips of 1 s, with the default protocol and three folds."""
    directory = tmp_path_factory.mktemp("colours")
    for clip_number in range(40):
        colour = "blue" if clip_number % 2 == 0 else "red"
        frames = generate_tinted_frames(colour, seed=clip_number, frames=10)
        write_video(directory / f"source/{colour}/{clip_number}.avi", frames, fps=10)
    run_cli("build", "folder", directory / "source", "--out", directory / "data")
    run_cli("split", directory / "data", "--folds", 3, "--name", "split")
    return directory / "data"


@pytest.fixture(scope="session")
def trained_run_directory(colour_dataset_directory, tmp_path_factory):
    """The directory of a finished run of a small model on `colour_dataset_directory`. Tests must not modify it."""
    run_directory = tmp_path_factory.mktemp("runs") / "run"
    train_tiny_model(colour_dataset_directory, output_directory=run_directory)
    return run_directory


class ReferenceBuild(NamedTuple):
    source: Path
    expected_hashes: dict[str, str]  # `hash_files` of the dataset that `source` gives with the default options.


@pytest.fixture(scope="session")
def slow_build(tmp_path_factory):
    """A `ReferenceBuild` of 24 clips. It takes about 1 s, which is long enough for a test to interrupt it."""
    directory = tmp_path_factory.mktemp("slow")
    frames = [generate_texture(frame_index // 20, (360, 288)) for frame_index in range(200)]
    video_path = write_video(directory / "v.avi", frames)
    source = write_distinct_copies(video_path, 24, directory / "source")
    dataset = build_folder_dataset(source, output_directory=directory / "out")
    return ReferenceBuild(source, hash_files(dataset.path))


@pytest.fixture
def short_backoff(monkeypatch):
    """Shorten the backoff between retries of a request."""
    monkeypatch.setattr(retries, "BACKOFF_SECONDS", [seconds / 500 for seconds in retries.BACKOFF_SECONDS])
