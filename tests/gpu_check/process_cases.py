"""Cases about a loader's resources, and about processes that end, fork or spawn while it runs."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from gpu_check.environment import load_epoch


class ResourceUsage(NamedTuple):
    thread_count: int
    host_mib: int
    gpu_mib: int


def measure_resources(environment):
    gc.collect()
    time.sleep(0.2)  # A thread that has exited stays in /proc briefly.
    resident_bytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    free_bytes, total_bytes = torch.cuda.mem_get_info() if environment.has_gpu else (0, 0)
    return ResourceUsage(
        len(os.listdir("/proc/self/task")), resident_bytes // 2**20, (total_bytes - free_bytes) // 2**20
    )


def assert_no_resource_leak(environment, run_round, round_count):
    for _ in range(5):
        run_round()
    before = measure_resources(environment)
    for _ in range(round_count):
        run_round()
    after = measure_resources(environment)
    note = f"{tuple(before)} to {tuple(after)}"
    assert after.thread_count <= before.thread_count, note
    assert after.host_mib <= before.host_mib + 150, note
    assert after.gpu_mib <= before.gpu_mib + 100, note
    return note


def check_resources_do_not_leak(environment):
    """25 loaders that are dropped, and alternating training and validation loaders, leak no threads or memory"""

    def use_new_loaders():
        for backend in environment.backends:
            load_epoch(environment.create_loader("frames", backend, 8, size=64, segments=2, workers=2))

    dropped_note = assert_no_resource_leak(environment, use_new_loaders, 25)
    backend = environment.backends[-1]
    loaders = [environment.create_loader("frames", backend, 8, size=64, train=train) for train in (True, False)]
    alternating_note = assert_no_resource_leak(environment, lambda: list(map(load_epoch, loaders)), 15)
    return f"(threads, host MiB, GPU MiB): {dropped_note}, and {alternating_note}"


MID_EPOCH_PROGRAM = """
import sys, time
from vidprep.loaders import ClipLoader
dataset, backend, device, exit_mode = sys.argv[1:]
loader = ClipLoader(dataset, "train", 8, backend=backend, device=device, size=112)
batches = iter(loader)
next(batches)
if exit_mode == "exception":
    raise ValueError("from the user's code")
if exit_mode == "epoch end":
    list(batches)
if exit_mode == "interrupt":
    print("loading", flush=True)
    while True:
        list(loader)
"""


def check_process_exit(environment):
    """An exit, an exception and Ctrl-C with batches in flight end the process with no abort or hang"""
    expected_statuses = {"exit": 0, "epoch end": 0, "exception": 1, "interrupt": -signal.SIGINT}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Children inherit an ignored SIGINT.
    arguments = [environment.data_directory / "frames", environment.backends[-1], str(environment.device)]
    processes = {
        exit_mode: subprocess.Popen(
            [sys.executable, "-c", MID_EPOCH_PROGRAM, *arguments, exit_mode],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for exit_mode in expected_statuses
    }
    assert processes["interrupt"].stdout.readline() == "loading\n"
    time.sleep(0.3)
    processes["interrupt"].send_signal(signal.SIGINT)
    for exit_mode, process in processes.items():
        errors = process.communicate(timeout=90)[1]
        assert process.returncode == expected_statuses[exit_mode], (exit_mode, process.returncode, errors)


def send_epoch_checksum(loader, connection):
    try:
        connection.send(load_epoch(loader).sum().item())
    except RuntimeError as error:
        connection.send(str(error))


def load_in_child(loader, start_method):
    context = multiprocessing.get_context(start_method)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=send_epoch_checksum, args=(loader, sender))
    child.start()
    child.join(90)
    assert child.exitcode == 0, (start_method, child.exitcode)
    return receiver.recv()


def check_child_processes(environment):
    """A loader works in a forked or spawned child. After CUDA has started, a forked child gets torch's error"""
    for backend in environment.backends:
        loader = environment.create_loader("frames", backend, 8, size=64)
        load_epoch(loader)  # The next epoch is now being prefetched.
        forked_result, spawned_result = (load_in_child(loader, method) for method in ("fork", "spawn"))
        expected = load_epoch(loader).sum().item()
        assert spawned_result == expected, (backend, spawned_result)
        if environment.has_gpu:
            assert "forked subprocess" in forked_result, (backend, forked_result)
        else:
            assert forked_result == expected, (backend, forked_result)
