"""Time `predict` on a recording, against the ffmpeg program only decoding it.

    python benchmarks/predicting.py MODEL VIDEO [--seconds 120] [--views whole]

Start-up is excluded: the model is loaded and has scored one clip before the clock starts. The row without the network
replaces the forward passes with constants, and so shows what reading and preprocessing cost.
"""

import argparse
import os
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from vidprep.cli.training import use_huge_pages
from vidprep.inference import Predictor, load_model, predict_videos


def measure_seconds(function):
    """Return the wall-clock time, and the CPU time of this process and its children."""
    start_wall_seconds = time.perf_counter()
    start_cpu_seconds = sum(os.times()[:4])
    function()
    return time.perf_counter() - start_wall_seconds, sum(os.times()[:4]) - start_cpu_seconds


def run_ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-nostdin", "-loglevel", "error", *map(str, arguments)], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("video", type=Path)
    parser.add_argument("--seconds", type=float, default=120, help="how much of the video to use")
    parser.add_argument("--views")
    args = parser.parse_args()

    use_huge_pages()
    model = load_model(args.model)
    class_count = len(model.input_spec.classes)
    constant_model = replace(model, compute_logits=lambda views: np.zeros((len(views), class_count)))
    predictor = Predictor(model, views=args.views)
    predictor.predict_clip(np.zeros((30, 72, 128, 3), np.uint8), fps=30)
    print(f"Window {predictor.window_seconds:g} s, hop {predictor.hop_seconds:g} s, views {predictor.views}")
    with tempfile.TemporaryDirectory() as directory:
        excerpt = Path(directory, f"excerpt{args.video.suffix}")
        run_ffmpeg("-i", args.video, "-t", args.seconds, "-an", "-c", "copy", excerpt)
        options = {"views": args.views, "output_directory": directory}
        cases = {
            "ffmpeg, decoding only": lambda: run_ffmpeg("-i", excerpt, "-f", "null", "-"),
            "predict": lambda: predict_videos(model, excerpt, **options),
            "predict without the network": lambda: predict_videos(constant_model, excerpt, **options),
        }
        baseline = None
        for name, function in cases.items():
            wall_seconds, cpu_seconds = measure_seconds(function)
            baseline = baseline or (wall_seconds, cpu_seconds)
            baseline_wall_seconds, baseline_cpu_seconds = baseline
            print(
                f"{name:<28}{wall_seconds:7.2f} s ({wall_seconds / baseline_wall_seconds:.2f}x), "
                f"{cpu_seconds:7.2f} s of CPU ({cpu_seconds / baseline_cpu_seconds:.2f}x)"
            )


if __name__ == "__main__":
    main()
