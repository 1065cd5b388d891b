"""Run a command, and turn its result into an exit status."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from vidprep.cli.arguments import parse_arguments
from vidprep.errors import VidprepError, translate_os_errors
from vidprep.reporting import escape_control_characters

# A shell reports a process that a signal ended as 128 plus the signal's number.
_EXIT_STATUS_INTERRUPTED = 128 + signal.SIGINT
_EXIT_STATUS_BROKEN_PIPE = 128 + 13


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with translate_os_errors():
            args = parse_arguments(sys.argv[1:] if argv is None else argv)
            exit_status: int | None = args.run(args)
            sys.stdout.flush()
    except VidprepError as error:
        print(escape_control_characters(f"error: {error}"), file=sys.stderr)
        return 1
    except BrokenPipeError:  # As in `vidprep info DIR | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_STATUS_BROKEN_PIPE
    except KeyboardInterrupt:
        print("\nStopped. Run the same command again to continue.", file=sys.stderr)
        return _EXIT_STATUS_INTERRUPTED
    return exit_status or 0
