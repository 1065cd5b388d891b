"""Measure what the training settings of `cctv` add, by cross-validation within the training clips of one fold.

    python benchmarks/ablation.py SCFD_DATASET WORK_DIRECTORY

It takes about half an hour of one core. The same command resumes it.
"""

import argparse
import csv
import shutil
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

import vidprep
from vidprep.scores import open_scores
from vidprep.trainer import evaluate_checkpoint, train_model

PROTOCOLS = ("inner1", "inner2")
# At this size, a variant trains in half the time.
COMMON_SETTINGS = {"size": 112, "test": False}
VARIANTS = {
    "cctv": {},
    "no-shift": {"model": "tsn"},
    "sgd": {"optimiser": "sgd", "lr": 0.002, "weight_decay": 5e-4},
    "no-zoom": {"crop": "whole_frame"},
    "no-smoothing": {"label_smoothing": 0},
}


def add_inner_protocols(dataset_directory):
    """Divide the training clips of `fold1` into two halves that share no group."""
    clips = vidprep.open_dataset(dataset_directory).clips("train", protocol="fold1")
    folds = StratifiedGroupKFold(2).split(clips, [clip.label for clip in clips], [clip.group for clip in clips])
    for name, (_, test_indices) in zip(PROTOCOLS, folds, strict=True):
        manifest_path = dataset_directory.with_name(f"{name}.csv")
        rows = [(clip.id, "test" if index in test_indices else "train") for index, clip in enumerate(clips)]
        with manifest_path.open("w", newline="") as file:
            csv.writer(file).writerows([("id", "split"), *rows])
        vidprep.split_dataset(dataset_directory, manifest=manifest_path, name=name)


def train_and_score(dataset_directory, run_directory, protocol, settings):
    """Return the last epoch's scores."""
    settings = COMMON_SETTINGS | settings
    train_model("cctv", dataset_directory, output_directory=run_directory, protocol=protocol, **settings)
    scores_directory = run_directory / "scores"
    evaluate_checkpoint(run_directory, dataset_directory, split="test", output_directory=scores_directory)
    return open_scores(scores_directory, vidprep.open_dataset(dataset_directory)).scores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, help="SCFD, as built by vidprep")
    parser.add_argument("work_directory", type=Path)
    args = parser.parse_args()
    dataset_directory = args.work_directory / "data"
    if not dataset_directory.exists():
        shutil.copytree(args.dataset, dataset_directory)
    add_inner_protocols(dataset_directory)

    print("| Variant | Top-1, % | AUC |\n| --- | --- | --- |")
    for name, settings in VARIANTS.items():
        fold_scores = Parallel(len(PROTOCOLS))(
            delayed(train_and_score)(dataset_directory, args.work_directory / name / protocol, protocol, settings)
            for protocol in PROTOCOLS
        )
        labels = np.concatenate([scores.labels for scores in fold_scores])
        probabilities = np.concatenate([scores.probabilities for scores in fold_scores])
        accuracy = np.mean(probabilities.argmax(1) == labels)
        print(f"| {name} | {100 * accuracy:.1f} | {roc_auc_score(labels, probabilities[:, 1]):.3f} |", flush=True)


if __name__ == "__main__":
    main()
