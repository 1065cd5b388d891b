"""Time `merge` on two built datasets, and `split` and `diff` on a large index that repeats the first one's rows."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from measure import Row, measure_seconds, print_table, run_command
from scale import write_large_index


def measure_command(name, *arguments):
    result = run_command([sys.executable, "-m", "vidprep", *arguments])
    return Row(name, [result.seconds], {"Memory, MB": round(result.peak_megabytes)})


def measure_merge(first, second, work_directory):
    def copy_inputs():
        shutil.copytree(first, work_directory / "copies/first")
        shutil.copytree(second, work_directory / "copies/second")

    rows = [measure_command("merge", "merge", first, second, "--out", work_directory / "merged")]
    rows.append(Row("Floor: copying both directories", [measure_seconds(copy_inputs)]))
    print_table("Merging", "seconds", rows, compare=False)


def measure_splits_and_diff(first, clip_count, work_directory):
    large = work_directory / "large"
    write_large_index(first, clip_count, large)
    options = ("--folds 5 --val 0.1 --name fold", "--train-fraction 0.25 --protocol fold --name quarter")
    rows = [measure_command(f"split {text}", "split", large, *text.split()) for text in options]
    rows.append(measure_command("diff, with 11 protocols", "diff", large, large))
    print_table(f"{clip_count:,} clips", "seconds", rows, compare=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=Path, help="a built dataset")
    parser.add_argument("second", type=Path, help="another one, with the same settings")
    parser.add_argument("--clips", type=int, default=100_000, help="the size of the large index")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        measure_merge(args.first, args.second, Path(work_directory))
        measure_splits_and_diff(args.first, args.clips, Path(work_directory))


if __name__ == "__main__":
    main()
