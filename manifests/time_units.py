"""The units of a cut list's times, and how the title of a `start` or `end` column states one."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


class TimeUnit(NamedTuple):
    name: str
    # The length in seconds that a plain number counts. None for frames, and for a format that requires colons.
    seconds: Fraction | None
    # The numbers of colon-separated fields that a cell may have, and the length in seconds that its last field counts.
    clock_field_counts: tuple[int, ...] = ()
    last_field_seconds: int = 1


MICROSECONDS = TimeUnit("microseconds", Fraction(1, 1_000_000))
MILLISECONDS = TimeUnit("milliseconds", Fraction(1, 1000))
SECONDS = TimeUnit("seconds", Fraction(1), clock_field_counts=(2, 3))
# 1:30 is one and a half minutes in a column of minutes, and one and a half hours in a column of hours.
MINUTES = TimeUnit("minutes", Fraction(60), clock_field_counts=(2,))
HOURS = TimeUnit("hours", Fraction(3600), clock_field_counts=(2,), last_field_seconds=60)
FRAMES = TimeUnit("frames", None)
HH_MM_SS = TimeUnit("hh:mm:ss", None, clock_field_counts=(3,))
MM_SS = TimeUnit("mm:ss", None, clock_field_counts=(2,))
HH_MM = TimeUnit("hh:mm", None, clock_field_counts=(2,), last_field_seconds=60)

UNIT_BY_WORD = {
    **dict.fromkeys(
        ("us", "μs", "usec", "usecs", "μsec", "micros", "microsec", "microsecond", "microseconds"), MICROSECONDS
    ),
    **dict.fromkeys(
        ("ms", "msec", "msecs", "millis", "millisec", "millisecs", "millisecond", "milliseconds"), MILLISECONDS
    ),
    **dict.fromkeys(("s", "ss", "sec", "secs", "second", "seconds"), SECONDS),
    **dict.fromkeys(("m", "mm", "min", "mins", "minute", "minutes"), MINUTES),
    **dict.fromkeys(("h", "hh", "hr", "hrs", "hour", "hours"), HOURS),
    **dict.fromkeys(("f", "fr", "frm", "frame", "frames"), FRAMES),
}
_CLOCK_FORMATS = {(HOURS, MINUTES, SECONDS): HH_MM_SS, (MINUTES, SECONDS): MM_SS, (HOURS, MINUTES): HH_MM}
_HH_MM_SS_WORDS = {"hms", "hhmmss", "timecode"}

_COLUMN_WORDS = {"start": {"start", "begin", "from"}, "end": {"end", "stop", "to"}}
# These words say nothing about the unit.
_NEUTRAL_WORDS = {"time", "timestamp", "t", "in", "at", "clip", "cut", "event", "segment"}
# These are valid only with a unit: `start_frame_index` is in frames, but `start_index` is unlikely to be in seconds.
_QUALIFIER_WORDS = {"offset", "position", "pos", "index", "idx", "number", "num", "no", "nr", "id", "#"}
# A title may repeat vidprep's own convention. `end (inclusive)` contradicts it, and is refused.
_CONVENTION_WORDS = {"start": "inclusive", "end": "exclusive"}
_KNOWN_WORDS = {*UNIT_BY_WORD, *_NEUTRAL_WORDS, *_QUALIFIER_WORDS, "start", "begin", "end", "stop"}


def parse_column_unit(title: str, column: str) -> TimeUnit | None:
    """Return the unit in the title of the `start` or `end` column, or None if the title has none.

    `Start (ms)`, `start_ms` and `startTimeMs` all give `MILLISECONDS`. An unknown unit raises `ValueError`.
    """
    ignored_words = {*_COLUMN_WORDS[column], *_NEUTRAL_WORDS, _CONVENTION_WORDS[column]}
    words = [word for word in _split_title(title) if word not in ignored_words]
    if not words:
        return None
    unit_words = [word for word in words if word not in _QUALIFIER_WORDS]
    if len(unit_words) == 1 and unit_words[0] in _HH_MM_SS_WORDS:
        return HH_MM_SS
    if all(word in UNIT_BY_WORD for word in unit_words):
        units = tuple(UNIT_BY_WORD[word] for word in unit_words)
        if len(set(units)) == 1:
            return units[0]
        if units in _CLOCK_FORMATS:
            return _CLOCK_FORMATS[units]
    raise ValueError(
        f"the column {title!r} has the unknown unit {' '.join(words)!r}. Use one of s, ms, us, min, h, frames, "
        f"hh:mm:ss, mm:ss and hh:mm, as in '{column} (ms)'. Times and frames count from 0, and the end is exclusive"
    )


def find_time_columns(titles: Sequence[str], column: str) -> list[int]:
    """Return the indices of the titles that name the `start` or `end` column, with a known unit or with none.

    If there are none, return the first that has an unknown unit, so that `parse_column_unit` can report it.
    """
    known_indices = []
    unknown_indices = []
    for index, title in enumerate(titles):
        if _COLUMN_WORDS.get(column, set()).isdisjoint(_split_title(title)):
            continue
        try:
            parse_column_unit(title, column)
        except ValueError:
            unknown_indices.append(index)
        else:
            known_indices.append(index)
    return known_indices or unknown_indices[:1]


def _split_title(title: str) -> list[str]:
    """Split a title into lower-case words: `startTimeMs`, `START TIME [ms]` and `starttimems` give the same three."""
    # A capital after a single letter does not start a word, so that `mSec` is not minutes and seconds.
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", unicodedata.normalize("NFKC", title)).lower()
    text = re.sub(r"(milli|micro)[\s_-]+", r"\1", text)
    text = re.sub(r"(?<=s)[.,](f+|s+|m+|ms|0+|x+)\b", "", text)  # The decimals in hh:mm:ss.fff.
    text = re.sub(r"(?<![a-z\d])(0|zero)[\s_-]based", "", text)
    words = []
    for word in re.findall(r"#|[^\s_\-:.,/()\[\]{}<>*?#]+", text):
        parts = [part for part in re.split(r"(start|begin|end|stop|timestamp|time|frames?)", word) if part]
        words += parts if _KNOWN_WORDS.issuperset(parts) else [word]
    return words
