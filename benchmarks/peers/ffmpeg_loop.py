"""Extract frames with one ffmpeg process for each clip, on all cores.

Usage: ffmpeg_loop.py SOURCE OUTPUT_DIRECTORY
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

INPUT_OPTIONS = ["-nostdin", "-loglevel", "fatal", "-threads", "1"]
# Of ffmpeg's quality values, -q:v 5 is the closest in PSNR to libjpeg's quality 85.
OUTPUT_OPTIONS = "-vf scale=-1:256 -filter_threads 1 -threads 1 -fps_mode passthrough -q:v 5 -huffman default"


def extract_frames(video, frame_directory):
    frame_directory.mkdir(parents=True)
    command = ["ffmpeg", *INPUT_OPTIONS, "-i", video, *OUTPUT_OPTIONS.split(), frame_directory / "img_%05d.jpg"]
    subprocess.run(command, check=True)


def main():
    source, output_directory = map(Path, sys.argv[1:])
    videos = sorted(source.rglob("*.avi"))
    frame_directories = [output_directory / video.stem for video in videos]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
        list(executor.map(extract_frames, videos, frame_directories))


if __name__ == "__main__":
    main()
