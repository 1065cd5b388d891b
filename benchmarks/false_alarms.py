"""Measure a model's false alarms on calm footage, and its recall on the fights that it has not trained on.

    python benchmarks/false_alarms.py RUN DATASET SOURCE_DIRECTORY CALM_DIRECTORY [OPTION OF PREDICT ...]

DATASET is the built dataset that RUN trained on, and SOURCE_DIRECTORY has its videos. Each fight of the test
split is one incident. Such a clip is about one window long, so its delay says little, and `--min-duration` would miss
it.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import vidprep
from vidprep.cli import main as run_command
from vidprep.manifests import write_table
from vidprep.sources import VIDEO_SUFFIX
from vidprep.trainer import load_checkpoint


def list_videos(directory):
    return sorted(path for path in directory.rglob("*") if VIDEO_SUFFIX.search(path.name))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("run", "dataset", "source_directory", "calm_directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--positive", default="violent", help="the class of the fights")
    args, predict_options = parser.parse_known_args()

    dataset = vidprep.open_dataset(args.dataset)
    test_clips = dataset.clips("test", protocol=load_checkpoint(args.run).data["protocol"])
    path_by_stem = {path.stem: path for path in list_videos(args.source_directory)}
    fight_paths = [
        path_by_stem[clip.id.rpartition("/")[2]] for clip in test_clips if dataset.classes[clip.label] == args.positive
    ]
    calm_paths = list_videos(args.calm_directory)
    rows = [(path.name, args.positive, "", "") for path in fight_paths]
    rows += [(path.name, "", "", "") for path in calm_paths]
    with tempfile.TemporaryDirectory() as directory:
        list_path = Path(directory, "held-out.csv")
        list_path.write_bytes(write_table(("video", "label", "start", "end"), rows))
        arguments = ["predict", args.run, *fight_paths, *calm_paths, "--annotations", list_path]
        arguments += ["--positive", args.positive, *predict_options]
        return run_command(list(map(str, arguments)))


if __name__ == "__main__":
    sys.exit(main())
