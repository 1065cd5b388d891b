"""Time builds after edits of a label list, as fractions of the first build: python benchmarks/editing.py HOCKEY"""

import argparse
import random
import resource
import tempfile
from pathlib import Path

from measure import VIDPREP, Row, print_table, run_command


class EditedDataset:
    """A list of the Hockey clips, and links to them that can be renamed."""

    def __init__(self, hockey_directory, work_directory):
        self.work_directory = work_directory
        self.video_directory = work_directory / "videos"
        self.video_directory.mkdir()
        self.labels = {}
        self.generator = random.Random(0)
        for video in sorted(hockey_directory.absolute().rglob("*.avi")):
            (self.video_directory / video.name).symlink_to(video)
            self.labels[video.name] = int(video.name.startswith("fi"))

    def choose_names(self, count):
        return self.generator.sample(sorted(self.labels), count)

    def relabel_clips(self, count):
        for name in self.choose_names(count):
            self.labels[name] = 1 - self.labels[name]

    def rename_clips(self, count):
        for name in self.choose_names(count):
            (self.video_directory / name).rename(self.video_directory / f"new-{name}")
            self.labels[f"new-{name}"] = self.labels.pop(name)

    def drop_clips(self, count):
        for name in self.choose_names(count):
            del self.labels[name]

    def measure_build(self):
        """Return the elapsed seconds and the CPU seconds."""
        list_path = self.work_directory / "labels.txt"
        list_path.write_text("".join(f"{name} {label}\n" for name, label in self.labels.items()))
        options = ["--annotations", list_path, "--out", self.work_directory / "data", "--overwrite"]
        cpu_start = get_child_cpu_seconds()
        seconds = run_command([VIDPREP, "build", "folder", self.video_directory, *options]).seconds
        return seconds, get_child_cpu_seconds() - cpu_start


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compare_edits(hockey_directory, work_directory, rounds):
    dataset = EditedDataset(hockey_directory, work_directory)
    first_seconds, first_cpu_seconds = dataset.measure_build()
    rows = [Row("The first build", [first_seconds])]
    edits = [
        ("Relabel", dataset.relabel_clips, 1),
        ("Relabel", dataset.relabel_clips, 10),
        ("Rename", dataset.rename_clips, 10),
        ("Drop", dataset.drop_clips, 10),
        ("Relabel", dataset.relabel_clips, 100),
    ]
    for verb, edit_clips, count in edits:
        row, cpu_row = Row(f"{verb} {count}"), Row("CPU")
        for _ in range(rounds):
            edit_clips(count)
            seconds, cpu_seconds = dataset.measure_build()
            row.runs.append(seconds)
            cpu_row.runs.append(cpu_seconds)
        row.notes["Of the first build"] = f"{row.median / first_seconds:.1%}"
        row.notes["Of its CPU time"] = f"{cpu_row.median / first_cpu_seconds:.1%}"
        rows.append(row)
    print_table("Building again after an edit", "seconds", rows, compare=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hockey", type=Path, help="a directory with all 1,000 Hockey Fight clips")
    parser.add_argument("--rounds", type=int, default=3, help="the number of times that each edit is made")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        compare_edits(args.hockey, Path(work_directory), args.rounds)


if __name__ == "__main__":
    main()
