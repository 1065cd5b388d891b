"""Building from long recordings, against the ffmpeg program: `long_videos.py VIDEO...`.

Each video should last ten minutes or more.
"""

import argparse
import random
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
from measure import CORES, VIDPREP, measure_megabytes, print_table, run_alternately, run_command

CUT_COUNT = 20
CLIP_SECONDS = 5
LOWER_FPS = 5
# Of ffmpeg's quality values, -q:v 5 is the closest in PSNR to libjpeg's quality 85.
JPEG_OPTIONS = ["-fps_mode", "passthrough", "-q:v", "5", "-huffman", "default"]


def measure_vidprep(video, output_directory, *options):
    shutil.rmtree(output_directory, ignore_errors=True)
    result = run_command([VIDPREP, "build", "folder", video, "--out", output_directory, *options])
    frame_count = result.output_lines[0].partition(" clips, ")[2].partition(" frames")[0]
    return result.seconds, {"Frames": frame_count, "MB": round(measure_megabytes(output_directory))}


def measure_ffmpeg(video, output_directory, spans, fps=None, process_count=CORES):
    """One process for each (start, duration) in `spans`. The processes that run at once share the cores."""
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir()
    filters = f"fps={fps},scale=-1:256" if fps else "scale=-1:256"
    # 0 lets ffmpeg choose the number of threads.
    threads = "1" if process_count == CORES else "0"

    def extract_frames(span):
        start, duration = span
        input_options = ["-threads", threads, "-ss", str(start), "-t", str(duration), "-i", video]
        output_options = ["-vf", filters, "-filter_threads", threads, "-threads", threads, *JPEG_OPTIONS]
        pattern = output_directory / f"{start}_%05d.jpg"
        subprocess.run(
            ["ffmpeg", "-nostdin", "-loglevel", "fatal", *input_options, *output_options, pattern], check=True
        )

    start_time = time.perf_counter()
    with ThreadPoolExecutor(process_count) as executor:
        list(executor.map(extract_frames, spans))
    seconds = time.perf_counter() - start_time
    return seconds, {
        "Frames": f"{len(list(output_directory.iterdir())):,}",
        "MB": round(measure_megabytes(output_directory)),
    }


def write_cut_list(path, video, spans):
    rows = [f"{video.name},a,{start},{start + duration}" for start, duration in spans]
    path.write_text("\n".join(["video,label,start,end", *rows]))
    return path


def compare_builds(video, work_directory, rounds, names):
    with av.open(video) as container:
        tiled_seconds = container.duration // av.time_base // (CLIP_SECONDS * CORES) * CLIP_SECONDS * CORES
    # One cut at a random time in each twentieth of the video.
    generator, interval = random.Random(0), tiled_seconds / CUT_COUNT
    starts = [round(index * interval + generator.uniform(0, interval - CLIP_SECONDS), 3) for index in range(CUT_COUNT)]
    cuts = [(start, CLIP_SECONDS) for start in starts]
    whole = [(0, tiled_seconds)]
    parts = [(start, tiled_seconds // CORES) for start in range(0, tiled_seconds, tiled_seconds // CORES)]
    cut_options = ["--annotations", write_cut_list(work_directory / "cuts.csv", video, cuts)]
    tile_options = ["--annotations", write_cut_list(work_directory / "tiles.csv", video, whole)]
    tile_options += ["--clip-seconds", CLIP_SECONDS]
    cases = {
        "cuts": (f"{CUT_COUNT} cuts of {CLIP_SECONDS} s", cut_options, cuts, cuts, None),
        "tiles": (f"tiled into {CLIP_SECONDS} s clips", tile_options, whole, parts, None),
        "fps": (f"tiled, at --fps {LOWER_FPS}", [*tile_options, "--fps", LOWER_FPS], whole, parts, LOWER_FPS),
    }
    run_ffmpeg = partial(measure_ffmpeg, video, work_directory / "ffmpeg")
    for name in names:
        title, options, sequential_spans, parallel_spans, fps = cases[name]
        benchmarks = {
            "vidprep": partial(measure_vidprep, video, work_directory / "vidprep", *options),
            "ffmpeg, one threaded process at a time": partial(run_ffmpeg, sequential_spans, fps, process_count=1),
            "ffmpeg, one process for each core": partial(run_ffmpeg, parallel_spans, fps),
        }
        print_table(f"{video.name}, {title}", "seconds", run_alternately(benchmarks, rounds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3, help="the number of runs of each benchmark")
    parser.add_argument("--only", nargs="+", choices=("cuts", "tiles", "fps"), default=("cuts", "tiles", "fps"))
    args = parser.parse_args()
    for video in args.videos:
        with tempfile.TemporaryDirectory() as work_directory:
            compare_builds(video.absolute(), Path(work_directory), args.rounds, args.only)


if __name__ == "__main__":
    main()
