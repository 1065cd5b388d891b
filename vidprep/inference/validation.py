"""Check the numbers that prediction takes."""

import math
from numbers import Real

from vidprep.errors import UsageError


def validate_seconds(name: str, seconds: object, *, minimum: float, allows_infinity: bool = False) -> None:
    is_valid = isinstance(seconds, Real) and float(seconds) >= minimum and (allows_infinity or math.isfinite(seconds))
    if not is_valid:
        raise UsageError(f"{name} is {seconds!r}, but must be a number of {minimum} or more.")


def validate_threshold(threshold: object) -> None:
    if not (isinstance(threshold, Real) and 0 < float(threshold) < 1):
        raise UsageError(f"threshold is {threshold!r}, but must be a number between 0 and 1, such as 0.5.")
