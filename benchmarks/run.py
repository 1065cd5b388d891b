"""Benchmark vidprep against its peers, and print the tables of docs/benchmarks.md."""

import argparse
import subprocess
import sys
from pathlib import Path

BENCHMARKS_DIRECTORY = Path(__file__).absolute().parent
sys.path.append(str(BENCHMARKS_DIRECTORY.parent / "tests"))  # For http_server and ray_cluster.
SUITE_NAMES = (
    "hockey",
    "mjpeg",
    "h264",
    "ways",
    "ray",
    "sthv1",
    "audit",
    "loading",
    "streaming",
    "training",
    "calls",
    "scale",
    "gpu",
)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hockey", type=Path, help="a directory with all 1,000 Hockey Fight clips")
    parser.add_argument("--rounds", type=int, default=3, help="the number of runs of each benchmark")
    parser.add_argument("--only", nargs="+", choices=SUITE_NAMES, default=SUITE_NAMES, help="the suites to run")
    parser.add_argument(
        "--work", type=Path, default=BENCHMARKS_DIRECTORY / ".work", help="the work directory, which needs about 30 GB"
    )
    return parser.parse_args()


def run_gpu_benchmarks(dataset_directory, frames_directory):
    for benchmark_name in ("loading", "training"):
        command = [sys.executable, BENCHMARKS_DIRECTORY / "gpu.py", benchmark_name, dataset_directory, frames_directory]
        subprocess.run(command, check=True)


def main():
    args = parse_arguments()
    source = args.hockey.absolute()
    work_directory = args.work.absolute()
    rounds = args.rounds

    import audit
    import building
    import calls
    import loading
    import scale
    import streaming
    import training

    # The "hockey" suite writes these two directories, and other suites read them.
    dataset_directory = work_directory / "hockey/0"
    frames_directory = work_directory / "hockey/1"
    suites = {
        "hockey": lambda: building.compare_hockey_builds(source, work_directory, rounds),
        "mjpeg": lambda: building.compare_synthetic_builds("Motion-JPEG", source, work_directory, rounds),
        "h264": lambda: building.compare_synthetic_builds("H.264", source, work_directory, rounds),
        "ways": lambda: building.compare_archives_and_decoders(source, work_directory, rounds),
        "ray": lambda: building.compare_ray_builds(source, work_directory, rounds),
        "sthv1": lambda: building.compare_sthv1_builds(dataset_directory, work_directory, rounds),
        "audit": lambda: audit.measure_recall(source, every=10),
        "loading": lambda: loading.compare_loaders(dataset_directory, frames_directory, source, rounds),
        "streaming": lambda: streaming.compare_loading_options(
            dataset_directory, frames_directory, source, work_directory, rounds
        ),
        "training": lambda: training.compare_training_steps(rounds),
        "calls": lambda: calls.run_benchmarks(dataset_directory, frames_directory, source, work_directory, rounds),
        "scale": lambda: scale.run_benchmarks(dataset_directory, source, work_directory),
        "gpu": lambda: run_gpu_benchmarks(dataset_directory, frames_directory),
    }
    selected_names = set(args.only)
    if not frames_directory.exists():
        selected_names.add("hockey")
    for name in SUITE_NAMES:
        if name in selected_names:
            suites[name]()


if __name__ == "__main__":
    main()
