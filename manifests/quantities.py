"""Option values as users type them, on the command line or in Python.

A number is parsed through its text, so that the float 0.1 means exactly 1/10 in both.
"""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction

from vidprep.errors import UsageError
from vidprep.manifests.cut_list import parse_seconds

_MIN_DURATION_SECONDS = Fraction(1, 100)
_MIN_FPS, _MAX_FPS = Fraction(1, 1000), 999


def parse_class_names(classes: str | Sequence[str]) -> list[str]:
    typed_names = classes.split(",") if isinstance(classes, str) else classes
    names = [unicodedata.normalize("NFC", name.strip()) for name in typed_names if name.strip()]
    if not names or len(set(names)) < len(names):
        raise UsageError(f"{classes!r} must name each class once, as in calm,fight")
    return names


def parse_duration(duration: str | float | Fraction) -> Fraction:
    """In seconds."""
    with suppress(ValueError):
        seconds = duration if isinstance(duration, Fraction) else parse_seconds(str(duration))
        if seconds >= _MIN_DURATION_SECONDS:
            return seconds
    raise UsageError(f"{duration!r} is not a time of 0.01 s or more")


def parse_frame_rate(fps: str | float | Fraction) -> float:
    """`12.5`, `12,5`, `25/2` and `12.5 fps` are the same rate."""
    with suppress(ValueError, ZeroDivisionError):
        rate = Fraction(str(fps).lower().removesuffix("fps").replace(",", "."))
        if _MIN_FPS <= rate <= _MAX_FPS:
            return float(rate)
    raise UsageError(f"{fps!r} is not a frame rate from {float(_MIN_FPS)} to {_MAX_FPS}, such as 5 or 30000/1001")


def parse_fraction(value: str | float | Fraction, *, allows_one: bool = False) -> Fraction:
    text = str(value).replace(",", ".")
    with suppress(ValueError, ZeroDivisionError):
        fraction = Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 < fraction < 1 or (allows_one and fraction == 1):
            return fraction
    raise UsageError(f"{value!r} is not a fraction between 0 and 1, such as 0.2 or 20%")
