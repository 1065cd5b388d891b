"""Generated datasets. A build stores JPEG frames unchanged if they need no scaling, so each kind reaches a loader."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from vidprep import demo

# Pillow's mode and options for each kind of JPEG.
JPEG_KINDS = {
    "420": ("RGB", {"subsampling": 2}),
    "422": ("RGB", {"subsampling": 1}),
    "444": ("RGB", {"subsampling": 0}),
    "grey": ("L", {}),
    "cmyk": ("CMYK", {}),
    "progressive": ("RGB", {"progressive": True}),
    "restart": ("RGB", {"restart_marker_blocks": 3}),
    "restart-every-mcu": ("RGB", {"restart_marker_blocks": 1}),
    "optimized": ("RGB", {"optimize": True}),
}
JPEG_SIZES = [(8, 8), (17, 17), (341, 256), (256, 341)]


def generate_texture(seed, width, height):
    """Detail at every scale. At 320 x 256 and quality 85 it takes about 12 kB, as a frame of Hockey does."""
    generator = np.random.default_rng(seed)
    pixels = np.full((height, width, 3), 128, np.float32)
    for cell_size, amplitude, channel_count in ((64, 40, 3), (24, 30, 1), (8, 12, 1), (3, 2, 1)):
        shape = (height // cell_size + 2, width // cell_size + 2, channel_count)
        noise = cv2.resize(generator.standard_normal(shape, np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
        pixels += amplitude * noise.reshape(height, width, -1)
    return pixels.clip(0, 255).astype(np.uint8)


def build_case_datasets(directory):
    """`kinds` has each kind and size of JPEG, `frames` and `video` the same 64 clips, and `motions` can be learned."""
    for kind_index, (kind, (mode, options)) in enumerate(JPEG_KINDS.items()):
        for width, height in JPEG_SIZES:
            clip_directory = directory / f"kinds-source/train/{kind}/{width}x{height}"
            clip_directory.mkdir(parents=True)
            for frame in range(4):
                image = Image.fromarray(generate_texture([kind_index, width, frame], width, height))
                image.convert(mode).save(clip_directory / f"{frame}.jpg", quality=85, **options)
    _write_panning_clips(directory / "frames-source", clip_count=64)
    demo.write_clips(directory / "motions-source", per_class=10)
    with ThreadPoolExecutor() as pool:
        builds = [
            pool.submit(_build_dataset, directory / "kinds-source", directory / "kinds"),
            pool.submit(_build_dataset, directory / "frames-source", directory / "frames"),
            pool.submit(_build_dataset, directory / "frames-source", directory / "video", "--store=video"),
            pool.submit(_build_dataset, directory / "motions-source", directory / "motions"),
        ]
        for build in builds:
            build.result()


def build_speed_dataset(directory, clip_count):
    """Returns the dataset, and a directory with the same JPEGs as files, for the peers."""
    _write_panning_clips(directory / "speed-source", clip_count)
    _build_dataset(directory / "speed-source", directory / "speed")
    return directory / "speed", directory / "speed-source"


def _write_panning_clips(directory, clip_count, frame_count=12, width=320, height=256):
    def write_clip(clip_index):
        clip_directory = directory / f"train/{'ab'[clip_index % 2]}/clip{clip_index:04}"
        clip_directory.mkdir(parents=True)
        texture = generate_texture(clip_index, width + 5 * frame_count, height)
        for frame in range(frame_count):
            pixels = np.ascontiguousarray(texture[:, 5 * frame : 5 * frame + width])
            jpeg = simplejpeg.encode_jpeg(pixels, 85, colorsubsampling="420")
            (clip_directory / f"img_{frame + 1:05}.jpg").write_bytes(jpeg)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_clip, range(clip_count)))


def _build_dataset(source, output_directory, *options):
    command = [sys.executable, "-m", "vidprep", "build", "folder", source, "--out", output_directory, *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
