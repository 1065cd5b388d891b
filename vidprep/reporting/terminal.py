"""Print text that may contain file names and labels."""

import re
from collections.abc import Iterable

# Control characters other than the newline, and the surrogates that stand for undecodable bytes in file names.
_CONTROL_CHARACTER_REGEX = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]"


def escape_control_characters(text: str) -> str:
    """Replace control characters by backslash escapes, so that a file name cannot send commands to a terminal."""
    return re.sub(_CONTROL_CHARACTER_REGEX, lambda match: match.group().encode("unicode_escape").decode(), text)


def print_lines(lines: Iterable[str]) -> None:
    print(escape_control_characters("\n".join(lines)), flush=True)
