"""Start and kill a worker process. This is the only part of the pool that differs between POSIX and Windows.

`multiprocessing.Process` is not used: its portable start method imports the user's script again in each worker, which
needs a `__main__` guard and repeats that script's imports.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as PipeEnd
else:
    from multiprocessing.connection import Connection as PipeEnd

__all__ = ["PipeEnd", "describe_exit_status", "kill_process_tree", "limit_process_count", "start_process"]

# In Python 3.12 on Windows, `multiprocessing.connection.wait` takes at most 63 handles, and uses some itself.
_MAX_WINDOWS_PROCESS_COUNT = 61
# On Windows, a crashed process exits with an NTSTATUS error code, such as 0xC0000005 for an access violation.
_MIN_NTSTATUS_ERROR = 0xC0000000


def limit_process_count(requested_count: int) -> int:
    if sys.platform == "win32":
        return min(requested_count, _MAX_WINDOWS_PROCESS_COUNT)
    return requested_count


def start_process(command: Sequence[str], environment: Mapping[str, str], pipe_handle: int) -> subprocess.Popen[bytes]:
    """The process inherits `pipe_handle`. It gets its own process group, so that Ctrl-C reaches only its parent."""
    options: dict[str, Any]
    if sys.platform == "win32":
        os.set_handle_inheritable(pipe_handle, True)
        options = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [pipe_handle]}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    else:
        options = {"pass_fds": [pipe_handle], "process_group": 0}
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, env=environment, **options)


def kill_process_tree(process: subprocess.Popen[bytes]) -> None:
    """Kill a process from `start_process` and its children, such as ffmpeg."""
    if sys.platform == "win32":
        taskkill = os.path.expandvars(r"%SystemRoot%\System32\taskkill.exe")
        with suppress(OSError):
            subprocess.run([taskkill, "/F", "/T", "/PID", str(process.pid)], capture_output=True)
        process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the second if only zombies remain.
            os.killpg(process.pid, signal.SIGKILL)


def describe_exit_status(exit_status: int) -> str:
    """For example `SIGSEGV`, `exit status 1` or `exit status 0xC0000005`."""
    if exit_status >= _MIN_NTSTATUS_ERROR:
        return f"exit status 0x{exit_status:X}"
    with suppress(ValueError):  # Only a negative status is a signal, and real-time signals have no name.
        return signal.Signals(-exit_status).name
    return f"exit status {exit_status}"
