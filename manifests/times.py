"""Parse the times in the cells of a cut list."""

import re
import unicodedata
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from vidprep.manifests.time_units import FRAMES, MICROSECONDS, MILLISECONDS, SECONDS, UNIT_BY_WORD, TimeUnit

_NUMBER_REGEX = r"(?:\d{1,15}(?:[.,]\d{0,20})?|[.,]\d{1,20})(?:[eE][+-]?\d{1,2})?"
_NUMBER_PATTERN = re.compile(_NUMBER_REGEX)
# One term of `1500 ms` or `1m30s`.
_TERM_PATTERN = re.compile(rf"(?P<number>{_NUMBER_REGEX})\s*(?P<unit>[^\W\d_]+)\.?\s*")
_TERMS_PATTERN = re.compile(rf"(?:{_TERM_PATTERN.pattern}){{1,4}}")
_CLOCK_PATTERN = re.compile(r"(?P<clock>(?:\d{1,4}:){1,2}\d{1,9}(?:[.,]\d{0,20})?)\s*(?P<unit>[^\W\d_]*)")
# In 1,234 and 1.234, the separator could be a decimal separator or a thousands separator.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[1-9]\d{0,2}(?P<separator>[.,])\d{3}")
# Values in these units are usually integers, and often exceed 1000.
_SMALL_UNITS = (MICROSECONDS, MILLISECONDS, FRAMES)


class Time(NamedTuple):
    """A position in a video: either seconds from its first frame, or a frame index from 0."""

    value: Fraction
    is_frame_index: bool = False


class SeparatorUsage(NamedTuple):
    """How the times in one list use `.` and `,`, which decides whether `1,234` is ambiguous."""

    used: frozenset[str] = frozenset()
    # Those that occur where they cannot be thousands separators, as in 0,5.
    known_decimal: frozenset[str] = frozenset()
    # The one that probably separates thousands, if any.
    probable_thousands: str | None = None


def inspect_separators(cells: Iterable[str], delimiter: str) -> SeparatorUsage:
    """Inspect all times of a list whose cells are separated by `delimiter`."""
    used = set()
    known_decimal = set()
    has_integers = False
    for cell in cells:
        has_integers |= cell.strip().isdecimal()
        for number in _NUMBER_PATTERN.findall(cell):
            separators = {".", ","}.intersection(number)
            used |= separators
            if not _AMBIGUOUS_NUMBER_PATTERN.fullmatch(number):
                known_decimal |= separators
    # A spreadsheet delimits with semicolons in locales that write 1.234,5 and with commas in those that write 1,234.5.
    # Otherwise, the evidence is a cell such as 950 beside 1,200: a list with three fixed decimals would have 950,000.
    thousands = "." if delimiter == ";" else ","
    is_probable = thousands not in known_decimal and (delimiter == "," or has_integers)
    return SeparatorUsage(frozenset(used), frozenset(known_decimal), thousands if is_probable else None)


def parse_time(text: str, column_unit: TimeUnit | None, separators: SeparatorUsage) -> Time:
    """Parse a number (`75.5`), a clock time (`1:15.5`) or numbers with units (`1500 ms`, `1m30s`).

    `column_unit` is the unit in the header. If it is None, a cell without a unit is in seconds. A cell that is invalid,
    ambiguous or in another unit than the header raises `ValueError`.
    """
    text = unicodedata.normalize("NFKC", text).strip()
    if _NUMBER_PATTERN.fullmatch(text):
        return _convert_number(text, column_unit or SECONDS, separators)
    if match := _CLOCK_PATTERN.fullmatch(text):
        cell_unit = _parse_cell_unit(text, match["unit"], column_unit) if match["unit"] else None
        return _convert_clock_time(match["clock"], column_unit or cell_unit or SECONDS)
    if _TERMS_PATTERN.fullmatch(text):
        return _convert_terms(text, column_unit, separators)
    expected = column_unit.name if column_unit else "seconds or h:mm:ss.fff"
    raise ValueError(f"{text!r} is not a time; write {expected}, with no sign and no thousands separator")


def _parse_cell_unit(text: str, word: str, column_unit: TimeUnit | None) -> TimeUnit:
    unit = UNIT_BY_WORD.get(word.lower())
    if unit is None:
        raise ValueError(f"{text!r} is not a time: it has the unknown unit {word!r}; use s, ms, us, min, h or frames")
    if column_unit and unit != column_unit:
        raise ValueError(f"{text!r} is in {unit.name}, but the unit in the header is {column_unit.name}")
    return unit


def _convert_terms(text: str, column_unit: TimeUnit | None, separators: SeparatorUsage) -> Time:
    terms = [(number, _parse_cell_unit(text, word, column_unit)) for number, word in _TERM_PATTERN.findall(text)]
    units = [unit for _, unit in terms]
    if len(units) > 1 and (FRAMES in units or len(set(units)) < len(units)):
        raise ValueError(f"{text!r} is not a time; use each unit once, and do not add frames to a time")
    total = sum(_convert_number(number, unit, separators).value for number, unit in terms)
    return Time(Fraction(total), is_frame_index=FRAMES in units)


def _convert_number(text: str, unit: TimeUnit, separators: SeparatorUsage) -> Time:
    if match := _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
        if len(separators.used) > 1:
            raise ValueError(
                f"{text!r} is ambiguous in a list that uses both . and , in times; use one decimal separator"
            )
        separator = match["separator"]
        is_large_count = unit in _SMALL_UNITS and separator not in separators.known_decimal
        if is_large_count or separator == separators.probable_thousands:
            raise ValueError(
                f"{text!r} is ambiguous in {unit.name}; write {text.replace(separator, '')}, "
                f"or {text}0 if {separator!r} is the decimal separator"
            )
    number = _parse_decimal(text)
    if unit == FRAMES:
        if number.denominator != 1:
            raise ValueError(f"{text!r} is not an integer, but its unit is frames")
        return Time(number, is_frame_index=True)
    if unit.seconds is None and number != 0:
        raise ValueError(f"{text!r} has no colon, but the unit in the header is {unit.name}")
    return Time(number * (unit.seconds or 0))


def _convert_clock_time(text: str, unit: TimeUnit) -> Time:
    fields = [_parse_decimal(field) for field in text.split(":")]
    if len(fields) not in unit.clock_field_counts:
        raise ValueError(f"{text!r} is a clock time with {len(fields)} fields, but its unit is {unit.name}")
    if any(field >= 60 for field in fields[1:]):
        raise ValueError(f"{text!r} has more than 59 minutes or seconds")
    total = Fraction(0)
    for field in fields:
        total = 60 * total + field
    return Time(total * unit.last_field_seconds)


def _parse_decimal(text: str) -> Fraction:
    return Fraction(text.replace(",", "."))
