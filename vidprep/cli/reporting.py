"""The commands `diff` and `report`. A function's docstring is the command's help."""

import json
from argparse import Namespace
from dataclasses import asdict

from vidprep.reporting import print_lines


def run_diff(args: Namespace) -> int:
    """List the clips that differ between two built datasets. The exit status is 0 if they are equal, else 1."""
    from vidprep.reporting import diff_datasets, format_diff

    diff = diff_datasets(args.first, args.second)
    if args.json:
        print(json.dumps({"is_equal": diff.is_equal, **asdict(diff)}, indent=2))
    else:
        print_lines(format_diff(diff))
    return 0 if diff.is_equal else 1


def run_report(args: Namespace) -> None:
    """Write one HTML page on a dataset (balance, samples, shared footage), or on a run's mistakes."""
    from vidprep.reporting import write_report

    path = write_report(args.dir, run=args.run_directory, output_path=args.out)
    print_lines([f"Wrote {path}"])
