"""With this directory on PYTHONPATH, each Python process on Linux follows the file rules of Windows."""

import errno
import os
import re
import sys
import warnings

_FORBIDDEN_NAME_PATTERN = re.compile(r'(?i)[<>:"\\|?*]|[^./][. ](/|$)|(^|/)(con|prn|aux|nul|com\d|lpt\d)([./]|$)')


def _check_name(path):
    if not isinstance(path, int) and _FORBIDDEN_NAME_PATTERN.search(os.fsdecode(path)):
        raise OSError(errno.EINVAL, "Windows forbids this name", path)


def _check_not_open(path, directory_descriptor):
    if directory_descriptor != -1:
        path = f"/proc/self/fd/{directory_descriptor}/{path}"
    open_paths = {os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
    if os.path.realpath(path) in open_paths:
        raise PermissionError(errno.EACCES, "Windows cannot delete or rename an open file", path)


def _check_event(event, arguments):
    if event == "os.mkdir" or (event == "open" and arguments[2] & os.O_CREAT):
        _check_name(arguments[0])
    elif event == "os.remove":
        _check_not_open(*arguments)
    elif event == "os.rename":
        source, target, source_directory, target_directory = arguments
        _check_name(target)
        _check_not_open(source, source_directory)
        _check_not_open(target, target_directory)
        if os.path.isdir(target):
            raise PermissionError(errno.EACCES, "Windows cannot replace a directory", target)


sys.addaudithook(_check_event)
# With PYTHONWARNDEFAULTENCODING set, this refuses the locale's encoding, which is not UTF-8 on Windows.
warnings.filterwarnings("error", category=EncodingWarning, module="vidprep")
