"""The conventional frame extractor: OpenCV decodes, resizes and writes, in one process per core.

Usage: opencv_loop.py SOURCE OUTPUT_DIRECTORY linear|area
"""

import multiprocessing
import os
import sys
from pathlib import Path

import cv2

INTERPOLATIONS = {"linear": cv2.INTER_LINEAR, "area": cv2.INTER_AREA}
MAX_SHORT_SIDE = 256


def extract_frames(video, frame_directory, interpolation):
    cv2.setNumThreads(1)
    frame_directory.mkdir(parents=True)
    capture = cv2.VideoCapture(str(video), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    frame_number = 0
    while True:
        has_frame, frame = capture.read()
        if not has_frame:
            break
        frame_number += 1
        height, width, _ = frame.shape
        short_side = min(width, height)
        if short_side > MAX_SHORT_SIDE:
            size = (round(width * MAX_SHORT_SIDE / short_side), round(height * MAX_SHORT_SIDE / short_side))
            frame = cv2.resize(frame, size, interpolation=interpolation)
        cv2.imwrite(f"{frame_directory}/img_{frame_number:05}.jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 85])


def main():
    source, output_directory, interpolation_name = sys.argv[1:]
    videos = sorted(file for file in Path(source).rglob("*") if file.suffix in (".avi", ".mp4"))
    jobs = [(video, Path(output_directory, video.stem), INTERPOLATIONS[interpolation_name]) for video in videos]
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.starmap(extract_frames, jobs, chunksize=1 + len(jobs) // 100)


if __name__ == "__main__":
    main()
