"""Find the parts of a download by their names, and read them as one file."""

import functools
import itertools
import re
import string
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from vidprep.storage import Location, VirtualFile

_ARCHIVE_SUFFIX = r"\.(?:zip|7z|rar|tar(?:\.(?:gz|bz2|xz|zst))?|tgz|tbz2?|txz|tzst)"
_SINGLE_ARCHIVE = re.compile(rf"(?i)(.+?){_ARCHIVE_SUFFIX}")
# Each pattern for a part's name has three groups: the prefix, the part's number and the suffix.
# x.part1.rar
_RAR_VOLUME = re.compile(r"(?i)(.+\.part)(\d+)(\.rar)")
# x.r00 follows x.rar, and x.z01 precedes x.zip.
_NUMBERED_EXTENSION = re.compile(r"(?i)(.+\.[rz])(\d{2,3})()")
# x.7z.001
_SPLIT_ARCHIVE = re.compile(
    rf"(?i)(.+{_ARCHIVE_SUFFIX}[._-]?(?:part[._-]?)?)(\d{{2,4}}|(?<=part)\d|[a-f][a-z]|a[a-z]{{2}})()"
)
# x-00 or x-aa. Only the content can confirm that such a file is an archive.
_SPLIT_FILE = re.compile(r"(?i)(.+[._-](?:part[._-]?)?)(\d{2,4}|[a-f][a-z])()")
_ARCHIVE_PART_PATTERNS = (_RAR_VOLUME, _NUMBERED_EXTENSION, _SPLIT_ARCHIVE)
_FIRST_NUMBERED_EXTENSION = {".rar": "r00", ".zip": "z01"}
_ABSENT_NAME_PREFIX = "vidprep-absent-"


@dataclass(frozen=True)
class PartSet:
    """The files of one archive, in reading order. An archive that is not split has one part."""

    stem: str
    names: tuple[str, ...]
    missing_names: tuple[str, ...] = ()
    # What one more part would be called. Names alone cannot show that the last part is missing.
    next_name: str | None = None
    # Whether the names alone say that this is an archive.
    is_archive_by_name: bool = True


class _Series(NamedTuple):
    """What the names of one archive's parts have in common."""

    pattern: re.Pattern[str]
    prefix: str
    suffix: str
    # Parts are numbered with digits or, as `split` does by default, with letters.
    uses_digits: bool


@functools.lru_cache(4096)  # The frames of different clips have the same few names.
def has_archive_name(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_SINGLE_ARCHIVE, *_ARCHIVE_PART_PATTERNS))


def group_parts(names: Iterable[str]) -> list[PartSet]:
    """Group the names in one directory into archives. Names that cannot belong to an archive are dropped."""
    names_by_series: dict[_Series, dict[str, str]] = defaultdict(dict)
    single_archives = {}
    for name in sorted(names):
        if _SINGLE_ARCHIVE.fullmatch(name) and not _RAR_VOLUME.fullmatch(name):
            single_archives[name.lower()] = name
            continue
        for pattern in (*_ARCHIVE_PART_PATTERNS, _SPLIT_FILE):
            if match := pattern.fullmatch(name):
                prefix, number_text, suffix = match.groups()
                names_by_series[_Series(pattern, prefix, suffix, number_text.isdigit())][number_text] = name
                break
    part_sets = [_order_parts(series, parts, single_archives) for series, parts in names_by_series.items()]
    for name in single_archives.values():
        part_sets.append(PartSet(re.sub(rf"(?i){_ARCHIVE_SUFFIX}$", "", name), (name,)))
    return part_sets


def find_parts(file: Location, given_names: Iterable[str] = ()) -> PartSet:
    """The archive that `file` would be a part of. `given_names` are files beside it that the user also named."""
    if not group_parts([file.name]):
        return _select_part_set(file.name, ())
    if not file.is_remote:
        return _select_part_set(file.name, file.parent.list_names())
    # A server may not list its directories, so request the likely names until no new part turns up.
    found_names = {file.name, *given_names}
    requested_names = set(found_names)
    is_server_checked = False
    guesses = set()
    if extension := _FIRST_NUMBERED_EXTENSION.get(PurePath(file.name).suffix):
        guesses.add(f"{PurePath(file.name).stem}.{extension}")
    while True:
        parts = _select_part_set(file.name, found_names)
        candidates = {*guesses, *parts.missing_names, *filter(None, [parts.next_name])} - requested_names
        new_names = {name for name in candidates if (file.parent / name).is_file()}
        if not new_names:
            return parts
        # A server that answers 200 for any name would have parts without end. Only the given names count there.
        if not is_server_checked and (file.parent / f"{_ABSENT_NAME_PREFIX}{min(new_names)}").is_file():
            return parts
        is_server_checked = True
        found_names |= new_names
        requested_names |= candidates


def _select_part_set(name: str, sibling_names: Iterable[str]) -> PartSet:
    single_file = PartSet(PurePath(name).stem, (name,))
    return next((parts for parts in group_parts(sibling_names) if name in parts.names), single_file)


def _order_parts(series: _Series, name_by_number_text: dict[str, str], single_archives: dict[str, str]) -> PartSet:
    """This removes x.rar or x.zip from `single_archives` if the series belongs to it."""
    name_by_number = {_parse_part_number(text): name for text, name in name_by_number_text.items()}
    number_width = min(map(len, name_by_number_text))
    has_main_file = series.pattern is _NUMBERED_EXTENSION
    is_spanned_zip = has_main_file and series.prefix[-1] in "zZ"
    starts_at_zero = 0 in name_by_number or not series.uses_digits or (has_main_file and not is_spanned_zip)

    def get_name(number: int) -> str:
        number_text = _format_part_number(number, number_width, series.uses_digits)
        return name_by_number.get(number, series.prefix + number_text + series.suffix)

    last_number = max(name_by_number)
    expected_names = [get_name(number) for number in range(0 if starts_at_zero else 1, last_number + 1)]
    found_names = set(name_by_number.values())
    if has_main_file:
        main_name = series.prefix[:-1] + ("zip" if is_spanned_zip else "rar")
        if main_name.lower() in single_archives:
            main_name = single_archives.pop(main_name.lower())
            found_names.add(main_name)
        expected_names.insert(len(expected_names) if is_spanned_zip else 0, main_name)
    return PartSet(
        stem=re.sub(rf"(?i)(\.[rz]|({_ARCHIVE_SUFFIX})?[._-]?(part[._-]?)?)$", "", series.prefix, count=1),
        names=tuple(name for name in expected_names if name in found_names),
        missing_names=tuple(name for name in expected_names if name not in found_names),
        next_name=get_name(last_number + 1),
        is_archive_by_name=series.pattern is not _SPLIT_FILE,
    )


def _parse_part_number(text: str) -> int:
    """Letters count in base 26: `aa` is 0, `ab` is 1 and `ba` is 26."""
    if text.isdigit():
        return int(text)
    return sum((ord(letter) - ord("a")) * 26**power for power, letter in enumerate(reversed(text.lower())))


def _format_part_number(number: int, width: int, uses_digits: bool) -> str:
    if uses_digits:
        return f"{number:0{width}}"
    return "".join(string.ascii_lowercase[number // 26**power % 26] for power in reversed(range(width)))


class ConcatenatedFile(VirtualFile):
    """Several files as one seekable file. Only one of them is open at a time."""

    def __init__(self, parts: Sequence[Location]) -> None:
        self._parts = parts
        self._open_part_index = -1
        self._open_part: Any = None
        self._part_offsets = list(itertools.accumulate((part.get_size() for part in parts), initial=0))
        super().__init__(self._part_offsets[-1])

    def read_at(self, offset: int, buffer: memoryview) -> int:
        part_index = bisect_right(self._part_offsets, offset) - 1
        if part_index != self._open_part_index:
            self._close_part()
            self._open_part = self._parts[part_index].open()
            self._open_part_index = part_index
        self._open_part.seek(offset - self._part_offsets[part_index])
        return int(self._open_part.readinto(buffer))

    def close(self) -> None:
        self._close_part()
        super().close()

    def _close_part(self) -> None:
        if self._open_part:
            self._open_part.close()
        self._open_part, self._open_part_index = None, -1
