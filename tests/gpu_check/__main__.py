"""Check vidprep on this machine's GPU, and write a Markdown report. Without a GPU, run the same code on the CPU."""

import argparse
import importlib.metadata
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from joblib import cpu_count

from gpu_check import data
from gpu_check.cases import SKIP_EXIT_STATUS, list_cases
from gpu_check.process_cases import check_resources_do_not_leak

REPOSITORY = Path(__file__).absolute().parents[2]
TIMEOUT_SECONDS = 240
LOADER_TEST_NAMES = (
    "loader",
    "views",
    "epochs",
    "prefetch",
    "antialiasing",
    "batch_options",
    "clip_selection",
    "jpeg_cropping",
)
PACKAGE_PREFIXES = ("torch", "nvidia-dali", "nvidia-nvimgcodec", "nvidia-nvjpeg", "numpy", "opencv", "timm", "mmaction")


class Outcome(NamedTuple):
    title: str
    # "passed", "FAILED" or "not run".
    status: str
    seconds: float
    output: str


def run_child(title, arguments, working_directory, timeout_seconds=TIMEOUT_SECONDS):
    """A crash or a hang fails only this child."""
    working_directory = tempfile.mkdtemp(dir=working_directory)
    search_path = [str(REPOSITORY / name) for name in ("", "tests", "benchmarks")] + sys.path
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "PYTHONUNBUFFERED": "1"}
    start_time = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-X", "faulthandler", *map(str, arguments)],
        cwd=working_directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout_seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGABRT)  # faulthandler then prints each thread's stack.
            output = f"{process.communicate()[0]}\nTimed out after {timeout_seconds} s."
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    status = {0: "passed", SKIP_EXIT_STATUS: "not run"}.get(process.returncode, "FAILED")
    if status == "FAILED":
        output += f"\nExit status {process.returncode}."
    outcome = Outcome(title, status, time.monotonic() - start_time, output.strip())
    print(f"{status:8}{outcome.seconds:4.0f} s  {title}", flush=True)
    return outcome


def list_test_commands(work_directory):
    """One pytest command for each file of the test suite whose GPU tests need no extra but DALI."""
    paths = [f"tests/loaders/test_{name}.py" for name in LOADER_TEST_NAMES]
    paths += ["tests/dataset/test_video_store.py", "tests/trainer/test_train.py"]
    options = ["-q", "-m", "gpu and not download", "--tb=short", "-p", "no:cacheprovider"]
    commands = {}
    for path in paths:
        directory_option = f"--basetemp={work_directory / Path(path).stem}"
        commands[f"The GPU tests in {path}"] = ["-m", "pytest", *options, directory_option, REPOSITORY / path]
    return commands


def describe_machine():
    rows = {"GPU": "none"}
    if torch.cuda.is_available():
        properties = torch.cuda.get_device_properties(0)
        rows["GPU"] = f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"
        rows["CUDA, cuDNN"] = f"{torch.version.cuda}, {torch.backends.cudnn.version()}"
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            rows["Driver"] = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    cpu_lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu_name = next((line.partition(": ")[2] for line in cpu_lines if line.startswith("model name")), "")
    rows["CPU"] = f"{cpu_name or platform.machine()}, {cpu_count()} cores"
    rows["System"] = f"{platform.platform()}, Python {platform.python_version()}"
    packages = {f"{package.name} {package.version}" for package in importlib.metadata.distributions()}
    rows["Packages"] = ", ".join(sorted(package for package in packages if package.startswith(PACKAGE_PREFIXES)))
    return rows


def format_report(summary, outcomes, benchmarks):
    lines = ["# vidprep GPU check", "", summary, "", "| Machine | |", "|---|---|"]
    lines += [f"| {name} | {value} |" for name, value in describe_machine().items()]
    lines += ["", "## Correctness", "", "| Case | Result | Seconds | Note |", "|---|---|---|---|"]
    for outcome in outcomes:
        note = outcome.output.rpartition("\n")[2].replace("|", "\\|")
        lines.append(f"| {outcome.title} | {outcome.status} | {outcome.seconds:.0f} | {note} |")
    lines += ["", "## Speed"]
    lines += [f"\n{benchmark.output}" for benchmark in benchmarks if benchmark.status == "passed"]
    for outcome in [*outcomes, *benchmarks]:
        if outcome.status == "FAILED":
            lines += ["", f"## Failed: {outcome.title}", ""]
            lines += [f"    {line}" for line in outcome.output.splitlines()[-200:]]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"), help="default: gpu-check.md")
    parser.add_argument("--only", choices=("correctness", "speed"), help="default: both")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes more")
    args = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    start_time = time.monotonic()
    notice = (
        ""
        if has_gpu
        else "There is no GPU, so a reduced workload ran on the CPU, and the results do not apply to a GPU. "
    )
    print(f"{notice}Generating data.", flush=True)

    with tempfile.TemporaryDirectory(prefix="vidprep-gpu-check-") as directory_name:
        work_directory = Path(directory_name)
        outcomes, benchmarks = [], []
        if args.only != "speed":
            data.build_case_datasets(work_directory)
            commands = {}
            if has_gpu and find_spec("pytest") and find_spec("psutil"):
                commands = list_test_commands(work_directory)
            else:
                reason = "needs pytest and psutil" if has_gpu else "needs a GPU"
                outcomes.append(Outcome("The GPU tests of the test suite", "not run", 0, reason))
            for case in list_cases():
                commands[case.__doc__] = ["-m", "gpu_check.cases", case.__name__, work_directory]
            # This case measures the GPU's total memory use, so it runs alone.
            exclusive_title = check_resources_do_not_leak.__doc__
            exclusive_command = commands.pop(exclusive_title)
            # Each child takes up to 3 GiB of GPU memory.
            max_child_count = torch.cuda.get_device_properties(0).total_memory // (4 * 2**30) if has_gpu else 2
            with ThreadPoolExecutor(max(1, min(cpu_count(), max_child_count, 12))) as pool:
                outcomes += pool.map(lambda item: run_child(*item, work_directory), commands.items())
            outcomes.append(run_child(exclusive_title, exclusive_command, work_directory))
        if args.only != "correctness":
            paths = data.build_speed_dataset(work_directory, clip_count=1024 if has_gpu else 8)
            for part in ("loading", "training"):
                arguments = [REPOSITORY / "benchmarks/gpu.py", part, *paths]
                timeout_seconds = TIMEOUT_SECONDS
                if args.compile:
                    arguments.append("--compile")
                    timeout_seconds *= 5
                benchmarks.append(run_child(f"The {part} benchmark", arguments, work_directory, timeout_seconds))

    statuses = [outcome.status for outcome in [*outcomes, *benchmarks]]
    counts = ", ".join(f"{statuses.count(status)} {status.lower()}" for status in ("passed", "FAILED", "not run"))
    summary = f"{notice}{counts}, in {time.monotonic() - start_time:.0f} s."
    args.out.write_text(format_report(summary, outcomes, benchmarks), "utf-8")
    for outcome in [*outcomes, *benchmarks]:
        if outcome.status == "FAILED":
            print(f"\n{outcome.title}\n{outcome.output[-2000:]}")
    print(f"\n{summary} Wrote {args.out}.")
    return int("FAILED" in statuses)


if __name__ == "__main__":
    sys.exit(main())
