"""The cost of each of the loader's options: `python benchmarks/batch_options.py DATASET`. It takes about 45 s.

The dataset must have been built from videos, since `frame_gap_seconds` needs a frame rate.
"""

import argparse
import itertools
import time
from functools import partial

import torch
from measure import print_table, run_alternately

from vidprep import Dataset
from vidprep.loaders import ClipLoader

WARM_UP_BATCHES = 2


def crop_random_square(frame, generator):
    side = min(frame) * 7 // 8
    return generator.integers(frame.width - side + 1), generator.integers(frame.height - side + 1), side, side


# The first row of each table is its baseline.
TABLES = {
    "Training": {
        "defaults": {},
        'crop="random_resized"': {"crop": "random_resized"},
        'crop="short_side_jitter"': {"crop": "short_side_jitter"},
        'crop="whole_frame"': {"crop": "whole_frame"},
        "crop=FUNCTION": {"crop": crop_random_square},
        "size=(128, 224)": {"size": (128, 224)},
        "num_views=2": {"num_views": 2},
        "num_views=4": {"num_views": 4},
        "frames_per_segment=2, frame_gap_seconds=0.15": {"frames_per_segment": 2, "frame_gap_seconds": 0.15},
        'split="all", train=True': {"split": "all", "train": True},
        "sample_weight": {"sample_weight": "weight"},
        "fields, one of text and one of numbers": {"fields": {"camera": str, "weight": float}},
    },
    "Evaluation": {"defaults": {"train": False}, 'views="stretch"': {"train": False, "views": "stretch"}},
}


class DatasetWithColumns(Dataset):
    """Generates any metadata column, so that the benchmark runs on a dataset that has none."""

    def get_metadata_column(self, name):
        return [str(1 + row % 3) for row in range(len(self))]


def measure_loader(data, options, seconds):
    loader = ClipLoader(data, **{"split": "train", "dtype": torch.uint8} | options)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in range(WARM_UP_BATCHES):
        batch = next(batches)
    frames_per_clip = batch["video"].shape[1:-3].numel()
    clip_count = 0
    start = time.perf_counter()
    cpu_start = time.process_time()
    while time.perf_counter() - start < seconds:
        clip_count += len(next(batches)["id"])
    if loader.device.type == "cuda":
        torch.cuda.synchronize()
    clips_per_second = clip_count / (time.perf_counter() - start)
    cpu_milliseconds = 1000 * (time.process_time() - cpu_start) / clip_count
    return clips_per_second, {"Frames per clip": frames_per_clip, "CPU ms per clip": f"{cpu_milliseconds:.1f}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--backend", default="auto", choices=["auto", "cpu", "dali"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.7, help="for each option in each round")
    args = parser.parse_args()
    data = DatasetWithColumns(args.dataset)
    for title, cases in TABLES.items():
        benchmarks = {
            name: partial(measure_loader, data, options | {"backend": args.backend}, args.seconds)
            for name, options in cases.items()
        }
        rows = run_alternately(benchmarks, args.rounds)
        for row in rows:
            row.notes["Time per clip, relative"] = f"{rows[0].median / row.median:.2f}x"
        print_table(f"{title}, uint8", "clips/s", rows, compare=False)


if __name__ == "__main__":
    main()
