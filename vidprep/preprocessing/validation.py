"""Checks of single arguments. Each error names the argument and its value."""

import math
from numbers import Integral, Real
from typing import Any

from vidprep.errors import UsageError


def validate_integer(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} is {value!r}, but must be an integer of at least {minimum}.")


def validate_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}, but must be one of: {', '.join(map(repr, choices))}.")


def is_positive_number(value: object) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf


def parse_range(name: str, value: Any, maximum: float = math.inf) -> tuple[float, float]:
    """`value` as (lower bound, upper bound), both positive."""
    if isinstance(value, tuple | list) and len(value) == 2 and all(map(is_positive_number, value)):
        lower_bound, upper_bound = map(float, value)
        if lower_bound <= upper_bound <= maximum:
            return lower_bound, upper_bound
    limit = "" if maximum == math.inf else f" <= {maximum:g}"
    raise UsageError(f"{name} is {value!r}, but must be a pair (low, high) with 0 < low <= high{limit}.")
