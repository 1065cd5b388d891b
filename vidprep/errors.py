"""The exceptions that vidprep raises. Each subclass has one cause, which is chosen where the failure is detected."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

_RESOURCE_ERROR_CODES = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.ENFILE})


class VidprepError(Exception):
    """The base class of vidprep's exceptions. The message gives the cause and the next step."""


class UsageError(VidprepError):
    """An argument, a setting or a file that the user supplied is invalid, or conflicts with existing data."""


class DecodeError(VidprepError):
    """A source file or clip cannot be read or decoded. This is the only kind that `allow_missing` can leave out."""


class CorruptDataError(VidprepError):
    """A file that vidprep wrote is missing, or differs from what was written."""


class NetworkError(VidprepError):
    """A server or a cluster did not answer, or refused a request. The data itself may be intact."""


class ResourceError(VidprepError):
    """The machine lacks disk space, memory, file descriptors or a working device, or another process holds a lock."""


class Problem(NamedTuple):
    """A clip or file that is left out of a dataset, and why."""

    name: str
    cause: str


def check_format_version(name: object, found_version: int, supported_version: int) -> None:
    if found_version > supported_version:
        raise UsageError(
            f"{name} has format {found_version}, and this vidprep reads up to {supported_version}: upgrade vidprep."
        )


def is_resource_error(error: OSError) -> bool:
    """Whether the machine ran out of something, as opposed to a fault of one file."""
    return error.errno in _RESOURCE_ERROR_CODES


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Raise an `OSError` as a `ResourceError` or a `UsageError`. It decorates the functions behind the commands."""
    try:
        yield
    except BrokenPipeError:  # The reader of standard output has exited, which is not a failure.
        raise
    except OSError as error:
        error_class = ResourceError if is_resource_error(error) else UsageError
        cause = f"{error.strerror or error}: {error.filename}" if error.filename else error.strerror or error
        raise error_class(f"{cause}. Fix that, then run the command again.") from error
