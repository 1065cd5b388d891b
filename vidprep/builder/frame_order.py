"""The order of a clip's image files, from their names.

`1.10.jpg` follows `1.9.jpg` if the names are counters, and precedes it if they are decimal times.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from vidprep.errors import DecodeError
from vidprep.sources import IMAGE_SUFFIX

# Text and numbers in turn: `img_12.jpg` gives ("img_", 12, "").
SortKey = tuple[str | int | Decimal, ...]

_INTEGER = re.compile(r"(\d+)")
# In `12.30.45.5`, only the last two numbers can be a decimal.
_DECIMAL = re.compile(r"(\d+)[.,](\d+)(?![.,]?\d)")
_DECIMAL_OR_INTEGER = re.compile(r"(\d+[.,]\d+(?![.,]?\d)|\d+)")
# Times that are rounded in the names count as evenly spaced if their steps differ by less than this factor.
_MAX_STEP_RATIO = Decimal("1.5")


class FrameName(NamedTuple):
    # What precedes the first number, or None if there is no number.
    prefix: str | None
    counter_key: SortKey
    decimal_key: SortKey
    # The digits on each side of the last decimal mark, if there is one.
    decimal_parts: tuple[str, str] | None


@functools.lru_cache(4096)  # The frames of different clips have the same few names.
def parse_frame_name(name: str) -> FrameName:
    stem = IMAGE_SUFFIX.sub("", name.lower())
    counter_key = tuple(int(piece) if index % 2 else piece for index, piece in enumerate(_INTEGER.split(stem)))
    prefix = str(counter_key[0]) if len(counter_key) > 1 else None
    decimals = _DECIMAL.findall(stem)
    if not decimals:
        return FrameName(prefix, counter_key, counter_key, None)
    pieces = enumerate(_DECIMAL_OR_INTEGER.split(stem))
    decimal_key = tuple(Decimal(piece.replace(",", ".")) if index % 2 else piece for index, piece in pieces)
    return FrameName(prefix, counter_key, decimal_key, decimals[-1])


def order_frames(names: Sequence[str]) -> list[int]:
    """The indices of `names` in frame order. Raises `DecodeError` if that order is not certain."""
    parsed_names = list(map(parse_frame_name, names))
    keys = [name.counter_key for name in parsed_names]
    if any(name.decimal_parts for name in parsed_names):
        decimal_keys = [name.decimal_key for name in parsed_names]
        if _sort_indices(decimal_keys) != _sort_indices(keys) or len(set(keys)) < len(keys):
            keys = decimal_keys if _are_decimal_times(parsed_names, names) else keys
    order = _sort_indices(keys)
    for index, next_index in itertools.pairwise(order):
        if keys[index] == keys[next_index]:
            first_name, second_name = sorted([names[index], names[next_index]])
            raise DecodeError(f"{first_name} and {second_name} have the same frame number; remove one")
    return order


def _sort_indices(keys: Sequence[SortKey]) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__)


def _are_decimal_times(parsed_names: Sequence[FrameName], names: Sequence[str]) -> bool:
    """The two readings of these names give different orders."""
    parts = [name.decimal_parts for name in parsed_names if name.decimal_parts]
    if len({name.decimal_key for name in parsed_names}) < len(names):  # 1.1 and 1.10 would be the same time.
        return False
    if len({name.counter_key for name in parsed_names}) < len(names):  # 1.05 and 1.5 would be the same frame.
        return True

    counters = sorted((int(whole), int(fraction)) for whole, fraction in parts)
    counter_steps = [b - a for (whole_a, a), (whole_b, b) in itertools.pairwise(counters) if whole_a == whole_b]
    times = sorted(Decimal(f"{whole}.{fraction}") for whole, fraction in parts)
    time_steps = [later - earlier for earlier, later in itertools.pairwise(times)]
    # A name such as `1.jpg` beside `1.5.jpg` is a whole second.
    has_whole_numbers = len(parts) < len(names)
    has_even_counters = len(counter_steps) > 1 and len(set(counter_steps)) == 1 and not has_whole_numbers
    has_even_times = len(time_steps) > 1 and max(time_steps) < _MAX_STEP_RATIO * min(time_steps)
    if has_even_counters != has_even_times:
        return has_even_times

    # A time of varying length may start with 0, as in 1.05, but does not end with it, as the counter in 1.20 does.
    long_fractions = [fraction for _, fraction in parts if len(fraction) > 1]
    has_trailing_zero = any(fraction.endswith("0") for fraction in long_fractions)
    has_leading_zero = any(fraction.startswith("0") for fraction in long_fractions)
    spans_seconds = int(times[0]) != int(times[-1]) or has_whole_numbers
    if not has_trailing_zero and (has_leading_zero or (spans_seconds and not has_even_counters)):
        return True
    if has_trailing_zero and not has_leading_zero and not spans_seconds:
        return False
    raise DecodeError(
        f"its frames' names, such as {min(names)} and {max(names)}, are ambiguous: they could be decimal times or "
        "counters; rename them with a fixed number of digits"
    )
