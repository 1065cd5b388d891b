"""Read a cut list: a table in which each row gives a label to a time interval of a video."""

from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

from vidprep.errors import UsageError
from vidprep.manifests.recipe import SPLIT_ALIASES
from vidprep.manifests.tables import (
    Header,
    MissingHeaderError,
    RowError,
    TableRow,
    clean_cell,
    create_row_error,
    name_further_columns,
    read_header_and_rows,
)
from vidprep.manifests.time_units import (
    FRAMES,
    HH_MM_SS,
    MM_SS,
    SECONDS,
    TimeUnit,
    find_time_columns,
    parse_column_unit,
)
from vidprep.manifests.times import SeparatorUsage, Time, inspect_separators, parse_time

_TIME_COLUMNS = ("start", "end")
_LABEL_COLUMNS = ("video", "label")
_REQUIRED_COLUMNS = (*_LABEL_COLUMNS, *_TIME_COLUMNS)
_OPTIONAL_COLUMNS = ("split", "group")
# A cell in one of these units has the same value in a column without a unit.
_DEFAULT_UNITS = (SECONDS, HH_MM_SS, MM_SS)


class CutRow(NamedTuple):
    """A row of a cut list. Without `start` and `end` it covers the whole video. Without a label it only lists it."""

    line_number: int
    video: str
    label: str
    start: Time | None
    end: Time | None
    split: str | None
    group: str
    # The cells of the further columns, by title.
    metadata: dict[str, str]
    # The number of frames that the row states, if any.
    frame_count: int | None = None


def parse_seconds(text: str) -> Fraction:
    """Parse a time, or raise `ValueError`. `75.5`, `75,5`, `1:15.5`, `0:01:15.500` and `75500 ms` are all the same."""
    time = parse_time(text, None, SeparatorUsage())
    if time.is_frame_index:
        raise ValueError(f"{text!r} is in frames; write seconds or h:mm:ss.fff")
    return time.value


def format_seconds(seconds: Fraction) -> str:
    return f"{float(seconds):.3f}"


def read_cut_list(data: bytes, file_name: str) -> list[CutRow]:
    """Parse a cut list, or raise one `UsageError` that lists its invalid rows."""
    header, table_rows = read_header_and_rows(data, file_name, _REQUIRED_COLUMNS, find_time_columns, _OPTIONAL_COLUMNS)
    try:
        units = _read_units(header)
    except ValueError as error:
        raise UsageError(f"{file_name}, line {header.line_number}: {error}.") from None
    return _parse_rows(header, table_rows, units, file_name)


def has_time_columns(data: bytes, file_name: str) -> bool:
    """Whether a file has the header of a cut list."""
    try:
        read_header_and_rows(data, file_name, _REQUIRED_COLUMNS, find_time_columns, _OPTIONAL_COLUMNS)
    except MissingHeaderError:
        return False
    return True


def read_label_table(data: bytes, file_name: str) -> list[CutRow]:
    """Parse a table that has the columns of a cut list, apart from `start` and `end`."""
    header, table_rows = read_header_and_rows(data, file_name, _LABEL_COLUMNS, optional_columns=_OPTIONAL_COLUMNS)
    # With `start` and `duration`, taking each video whole would give the label to the wrong frames.
    for column, other_column in (("start", "end"), ("end", "start")):
        for index in find_time_columns(header.titles, column):
            with suppress(ValueError):  # A title such as `start_date` is not a time in the video.
                parse_column_unit(header.titles[index], column)
                raise UsageError(
                    f"{file_name} has the column {header.titles[index]!r}, but no column '{other_column}'. "
                    "A cut list needs both. To use whole videos, rename or remove that column."
                )
    return _parse_rows(header, table_rows, {}, file_name)


def _parse_rows(
    header: Header, table_rows: Iterable[TableRow], units: dict[str, TimeUnit | None], file_name: str
) -> list[CutRow]:
    """`units` is empty if the table has no time columns."""
    table = [row._replace(cells=list(map(clean_cell, row.cells))) for row in table_rows]
    if not table:
        raise UsageError(f"{file_name} has a header but no rows. Add a row for each {'cut' if units else 'video'}.")
    further_columns = name_further_columns(header, table, (*_LABEL_COLUMNS, *units, *_OPTIONAL_COLUMNS))
    named_cells = [dict(zip(header.columns, row.cells, strict=True)) for row in table]
    time_cells = (cells[column] for cells in named_cells for column in units)
    separators = inspect_separators(time_cells, header.delimiter)
    has_splits = any(cells.get("split") for cells in named_cells)
    rows = []
    row_errors: list[RowError] = []
    for (line_number, all_cells), cells in zip(table, named_cells, strict=True):
        metadata = {name: all_cells[index] for name, index in further_columns.items()}
        try:
            row = _parse_row(line_number, cells, metadata, units, separators)
        except ValueError as error:
            row_errors.append((line_number, str(error)))
            continue
        is_unlabelled_clip = not units and row.label in ("", "-1")
        if has_splits and not row.split and not is_unlabelled_clip:
            row_errors.append((line_number, "it has no split, and other rows have one"))
        rows.append(row)
    if row_errors:
        raise create_row_error(file_name, row_errors)
    return rows


def _read_units(header: Header) -> dict[str, TimeUnit | None]:
    """Return the unit of `start` and of `end`, which is None if the header gives none."""
    titles = {column: header.titles[header.columns.index(column)] for column in _TIME_COLUMNS}
    units = {column: parse_column_unit(title, column) for column, title in titles.items()}
    for column, other_column in (("start", "end"), ("end", "start")):
        unit = units[column]
        if unit and unit not in _DEFAULT_UNITS and units[other_column] is None:
            raise ValueError(
                f"the column {titles[column]!r} is in {unit.name}, but {titles[other_column]!r} has no unit. "
                "Give the unit in both"
            )
        if unit is None:
            continue
        # With `start_min` beside `start_sec`, the time may be their sum, so neither can be ignored.
        for index in find_time_columns(header.titles, column):
            other_title = header.titles[index]
            if parse_column_unit(other_title, column) not in (unit, None, FRAMES, HH_MM_SS, MM_SS):
                raise ValueError(
                    f"the columns {titles[column]!r} and {other_title!r} give the {column} in two units. "
                    "Combine them into one column"
                )
    return units


def _parse_row(
    line_number: int,
    cells: dict[str, str],
    metadata: dict[str, str],
    units: dict[str, TimeUnit | None],
    separators: SeparatorUsage,
) -> CutRow:
    start = parse_time(cells["start"], units["start"], separators) if units and cells["start"] else None
    end = parse_time(cells["end"], units["end"], separators) if units and cells["end"] else None
    split = cells.get("split", "").lower()
    if not cells["video"]:
        raise ValueError("it names no video")
    if (start is None) != (end is None):
        raise ValueError("give both start and end, or neither for the whole video")
    if start and end and start.is_frame_index != end.is_frame_index:
        raise ValueError(f"only one of its start ({cells['start']}) and its end ({cells['end']}) is in frames")
    if start and end and end.value <= start.value:
        raise ValueError(f"its end ({cells['end']}) is not after its start ({cells['start']})")
    if start and not cells["label"]:
        raise ValueError("it has no label")
    if split and split not in SPLIT_ALIASES:
        raise ValueError(f"its split is {cells['split']!r}, not train, val or test")
    video = cells["video"].replace("\\", "/").rstrip("/")
    label = cells["label"].replace("\N{NO-BREAK SPACE}", " ")  # Text that is pasted from a web page has these.
    return CutRow(line_number, video, label, start, end, SPLIT_ALIASES.get(split), cells.get("group", ""), metadata)
