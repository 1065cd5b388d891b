"""Run benchmarks in alternation, and print tables that compare them."""

import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

CORES = len(os.sched_getaffinity(0))
VIDPREP = Path(sys.executable).with_name("vidprep")


@dataclass
class Row:
    name: str
    # One measurement for each run, in the table's unit.
    runs: list = field(default_factory=list)
    notes: dict = field(default_factory=dict)

    @property
    def median(self):
        return statistics.median(self.runs)


# A process inherits its parent's peak memory, so a small launcher process starts each command.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1e3)
sys.exit(status != 0)
"""


class CommandResult(NamedTuple):
    seconds: float
    # Of the command's largest process.
    peak_megabytes: float
    output_lines: list[str]


def run_command(command, **options):
    command = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options)
    *output_lines, usage_line = process.stdout.splitlines()
    seconds, peak_megabytes = map(float, usage_line.split())
    return CommandResult(seconds, peak_megabytes, output_lines)


def measure_seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure_megabytes(directory):
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file()) / 1e6


def run_alternately(benchmarks, rounds):
    """Run each benchmark once per round, so that variation in the machine's load affects all of them.

    `benchmarks` maps each name to a function that returns a measurement and a dict of notes.
    """
    rows = [Row(name) for name in benchmarks]
    for _ in range(rounds):
        for row in rows:
            measurement, notes = benchmarks[row.name]()
            row.runs.append(measurement)
            row.notes |= notes
    return rows


def format_psnr(pairs):
    mean_squared_error = np.mean([np.mean((actual.astype(np.float32) - expected) ** 2) for actual, expected in pairs])
    return f"{10 * np.log10(255**2 / mean_squared_error):.2f}"


def print_table(title, unit, rows, compare=True):
    """The first row is vidprep's, and the others are compared with it."""
    baseline = rows[0]
    note_keys = list(dict.fromkeys(key for row in rows for key in row.notes))
    header = ["", f"{unit}: median (range)" if len(baseline.runs) > 1 else unit]
    if compare:
        header.append("vidprep's lead")
    header += note_keys
    lines = [header, ["---"] * len(header)]
    for row in rows:
        cells = [row.name, _format_runs(row)]
        if compare:
            cells.append("" if row is baseline else f"{_compute_speedup(baseline, row, unit):.2f}x")
        cells += [str(row.notes.get(key, "")) for key in note_keys]
        lines.append(cells)
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def _format_runs(row):
    number_format = ",.2f" if row.median < 100 else ",.0f"
    median = format(row.median, number_format)
    if len(row.runs) == 1:
        return median
    return f"{median} ({min(row.runs):{number_format}}-{max(row.runs):{number_format}})"


def _compute_speedup(baseline, row, unit):
    is_duration = unit.endswith("seconds")
    return row.median / baseline.median if is_duration else baseline.median / row.median
