"""Synthetic videos and images whose pixels encode their clip and frame numbers, and functions that run commands."""

import hashlib
import io
import os
import socket
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import psutil
from archive_helpers import write_files
from PIL import Image

import vidprep
from vidprep.cli import main

VIDPREP_COMMAND = [sys.executable, "-m", "vidprep"]
REPOSITORY = Path(__file__).absolute().parents[1]
TINY_MODEL_ARGUMENTS = ["--model", "tiny_models:tiny"]
TINY_RUN_ARGUMENTS = [
    "quick",
    "model=tiny_models:tiny",
    "size=24",
    "segments=3",
    "epochs=3",
    "optimiser=sgd",
    "weight_decay=5e-4",
    "lr=0.05",
    "warmup_steps=2",
]
# Limits on the absolute error, in 8-bit levels. The `loader` fixture raises them for nvJPEG, which rounds differently.
PIXEL_TOLERANCE = {"mean": 0.5, "maximum": 6}

_BIT_COUNT = 8  # The number of bars that encode a frame number or a clip number.
_UNSPECIFIED_COLORSPACE = 2  # FFmpeg's AVCOL_SPC_UNSPECIFIED.
_TINTS = {"red": [120, 0, 0], "green": [0, 120, 0], "blue": [0, 0, 120]}


def run_cli(*args, expected_status=0):
    """Run a command in this process, check its exit status, and return its stdout and stderr together."""
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        try:
            actual_status = main([str(argument) for argument in args])
        except SystemExit as system_exit:
            actual_status = system_exit.code
    assert actual_status == expected_status, output.getvalue()
    return output.getvalue()


def run_program(*command, expected_status=0):
    """Run a subprocess with no GPU, check that it exits with `expected_status`, and return its stdout."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join([str(REPOSITORY), str(REPOSITORY / "tests")]),
    }
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result.stdout


def run_torchrun(ranks, *arguments, expected_status=0):
    """Run a script or `-m module` in `ranks` processes, and return their stdout."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    command = [*launcher, "--master-port", find_free_port(), "--nproc-per-node", ranks, *arguments]
    return run_program(*command, expected_status=expected_status)


def build_folder_dataset(source, *options, output_directory="out"):
    run_cli("build", "folder", source, "--out", output_directory, *options)
    return vidprep.open_dataset(output_directory)


def train_tiny_model(data, *settings, output_directory="run", expected_status=0):
    arguments = [*TINY_RUN_ARGUMENTS, "precision=float32", "device=cpu", *settings]
    return run_cli("train", *arguments, "--data", data, "--out", output_directory, expected_status=expected_status)


def list_clip_ids(dataset, *args, **options):
    return [clip.id for clip in dataset.clips(*args, **options)]


def hash_files(directory):
    """Return a mapping from each file's path, relative to `directory`, to its SHA-256."""
    files = (file for file in Path(directory).rglob("*") if file.is_file())
    return {file.relative_to(directory).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` until it returns a truthy value, and return that value. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(0.005)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        return port


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def list_build_children(process):
    """Return the descendants of `process`, except multiprocessing's resource tracker.

    Python 3.14 starts the tracker for any lock, and it exits by itself.
    """
    children = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "multiprocessing.resource_tracker" not in " ".join(child.cmdline()):
                children.append(child)
    return children


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _encode_bits(number):
    """Return the low bits of `number`, least significant first."""
    return [(number >> bit_index) & 1 for bit_index in range(_BIT_COUNT)]


def draw_numbered_frame(frame, clip=0, size=(64, 48)):
    """Return an RGB image of black and white bars. `size` is (width, height).

    The top third encodes `frame` in binary, the middle third is noise, and the bottom third encodes `clip`.
    """
    frame_bits = _encode_bits(frame)
    clip_bits = _encode_bits(clip)
    noise_rows = np.random.default_rng([frame, clip]).integers(0, 2, (2, _BIT_COUNT))
    bits = np.array([frame_bits, frame_bits, *noise_rows, clip_bits, clip_bits], np.uint8)
    image = Image.fromarray(30 + 190 * bits).resize(size, Image.Resampling.NEAREST)
    return np.array(image.convert("RGB"))


def read_numbers(frames):
    """Return [frame numbers, clip numbers] of [N, H, W, 3] images from `draw_numbered_frame`."""
    _, height, width, _ = frames.shape
    rows = [height // 6, height * 5 // 6]
    columns = ((np.arange(_BIT_COUNT) + 0.5) * width / _BIT_COUNT).astype(int)
    green_channel = np.asarray(frames)[..., 1]
    bits = green_channel[:, rows][:, :, columns] > 128
    bit_values = 1 << np.arange(_BIT_COUNT)
    return (bits @ bit_values).T.tolist()


def generate_texture(seed, size=(64, 48), cells=6):
    """Return an RGB image that interpolates a `cells` x `cells` grid of random colours. `size` is (width, height)."""
    grid = np.random.default_rng(seed).integers(30, 226, (cells, cells, 3), np.uint8)
    return np.array(Image.fromarray(grid).resize(size, Image.Resampling.BICUBIC))


def encode_noise(seed, size=(40, 32), mode="RGB", **options):
    """Saturated noise, in which any colour that leaks from another frame is visible."""
    width, height = size
    pixels = np.random.default_rng(seed).integers(0, 2, (height, width, 3), np.uint8) * 255
    buffer = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(buffer, "JPEG", **options)
    return buffer.getvalue()


def generate_tinted_frames(colour, seed, frames, size=(64, 48)):
    tint = np.array(_TINTS[colour], np.uint8)
    return [generate_texture([seed, frame_index], size) // 2 + tint for frame_index in range(frames)]


def write_video(
    path, frames, codec="mpeg4", *, format=None, pixels=None, fps=25, times=None, options=None, muxer=None, prepare=None
):
    """Encode a video, and return its path.

    Args:
        path: The output file. Its parent directories are created.
        frames: RGB images, or the number of frames to draw with `draw_numbered_frame`.
        codec: The name of an FFmpeg encoder.
        format: The container format. By default, the extension of `path` determines it.
        pixels: The pixel format.
        fps: The frame rate.
        times: The timestamp of each frame, in units of 1 / `fps`.
        options: The encoder's options.
        muxer: The container's options.
        prepare: A function that is called with the stream before encoding.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(frames, int):
        frames = [draw_numbered_frame(frame_index) for frame_index in range(frames)]
    if not pixels:
        pixels = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    if not options:
        options = {"crf": "12"} if codec == "libx264" else {"qmin": "2", "qmax": "2"}
    with av.open(path, "w", format, container_options=muxer or {}) as container:
        height, width, _ = frames[0].shape
        stream = container.add_stream(codec, fps, options, width=width, height=height, pix_fmt=pixels)
        encoder = stream.codec_context
        encoder.thread_count = 1
        if prepare:
            prepare(stream)
        colour_options = {}
        if encoder.colorspace != _UNSPECIFIED_COLORSPACE:
            colour_options = {"dst_colorspace": encoder.colorspace, "dst_color_range": encoder.color_range}
        for frame_index, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(format=pixels, threads=1, **colour_options)
            frame.pts = times[frame_index] if times else frame_index
            frame.time_base = 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_long_video(path, *, keyframe_interval=10, size=(64, 48), has_noise=False):
    """25 s of numbered frames at 10 fps, which is long enough to be divided among workers."""
    frames = [draw_numbered_frame(frame_index, size=size) for frame_index in range(250)]
    if has_noise:  # It does not compress, so the file is several megabytes.
        generator = np.random.default_rng(0)
        frames = [frame + generator.integers(0, 30, frame.shape, np.uint8) for frame in frames]
    options = {"crf": "12", "preset": "ultrafast", "x264-params": f"keyint={keyframe_interval}:scenecut=0"}
    return write_video(path, frames, "libx264", fps=10, options=options)


def write_clip(path, number, frames=10, **options):
    """Write a video of `frames` numbered frames, with `number` as its clip number."""
    return write_video(path, [draw_numbered_frame(frame_index, number) for frame_index in range(frames)], **options)


def write_image(path, image, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, **options)
    return path


def write_class_directories(directory, per_class=6):
    """Write `per_class` clips to each of cats/ and dogs/, numbered consecutively from cats/v0.avi."""
    for clip_number in range(2 * per_class):
        class_name = "cats" if clip_number < per_class else "dogs"
        write_clip(Path(directory, class_name, f"v{clip_number}.avi"), clip_number)
    return Path(directory)


def write_distinct_copies(video_path, copy_count, directory):
    """Copy an AVI file alternately to a/ and b/. Trailing zeros give each copy a different hash."""
    content = Path(video_path).read_bytes()
    for copy_index in range(copy_count):
        class_name = "a" if copy_index % 2 == 0 else "b"
        write_files({f"{class_name}/{copy_index}.avi": content + bytes(copy_index)}, directory)
    return Path(directory)


def convert_to_images(video):
    """Convert a [..., 3, H, W] tensor to a [..., H, W, 3] array."""
    return video.cpu().movedim(-3, -1).numpy()


def are_batches_equal(batches, other_batches):
    if len(batches) != len(other_batches):
        return False
    return all(
        batch["id"] == other_batch["id"] and batch["video"].equal(other_batch["video"])
        for batch, other_batch in zip(batches, other_batches, strict=True)
    )


def assert_close(video, expected):
    absolute_error = np.abs(video.astype(int) - expected)
    assert absolute_error.mean() < PIXEL_TOLERANCE["mean"]
    assert absolute_error.max() <= PIXEL_TOLERANCE["maximum"]
