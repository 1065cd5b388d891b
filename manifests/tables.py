"""Read and write CSV tables that users open, edit and save in a spreadsheet."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from vidprep.errors import UsageError

# A spreadsheet evaluates a cell that starts like a formula. A leading apostrophe escapes it, so that it stays text.
_PREFIXES_TO_ESCAPE = ("=", "+", "-", "@", "\t", "\r", "'")
# A spreadsheet may be configured to split at semicolons or tabs, which would make a formula of the middle of a name.
_NEEDS_QUOTES = re.compile(r"[;\t\r]|^ ")
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE_NUMBER = 30
_MAX_REPORTED_ROWS = 20
# Other names for a column. They apply only if no column has that name itself.
_COLUMN_ALIASES = {
    "video": ("file", "filename", "path"),
    "label": ("class",),
    "start": ("from", "begin"),
    "end": ("to", "stop"),
    "id": ("clip", "clip_id", "video"),
    "split": ("set", "subset"),
    "group": ("group_id",),
}

# A line number, and the reason why the row on that line is invalid.
type RowError = tuple[int, str]
# Given a header's titles and a required column that none of them names, this returns the indices of titles to use.
type ColumnFinder = Callable[[Sequence[str], str], Sequence[int]]


class MissingHeaderError(UsageError):
    """No line near the top of a file has all the required columns."""


class Header(NamedTuple):
    line_number: int
    delimiter: str
    # The cells of the header as they are written, and the normalized name of each.
    titles: list[str]
    columns: list[str]


def write_table(header: Sequence[str], rows: Iterable[Sequence[str | float]], delimiter: str = ",") -> bytes:
    """Serialize rows as UTF-8 CSV. If `header` is empty, there is no header line."""
    output = io.StringIO()
    plain_writer = csv.writer(output, delimiter=delimiter, lineterminator="\n")
    quoting_writer = csv.writer(output, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    if header:
        rows = itertools.chain([header], rows)
    for row in rows:
        text_cells = [cell for cell in row if isinstance(cell, str)]
        writer = quoting_writer if any(map(_NEEDS_QUOTES.search, text_cells)) else plain_writer
        writer.writerow(map(_escape_cell, row))
    return output.getvalue().encode()


class TableRow(NamedTuple):
    line_number: int
    # One for each column of the header.
    cells: list[str]


def read_table(data: bytes, file_name: str, required_columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Return the line number of each row that is not blank, and its cells by normalized column name."""
    header, rows = read_header_and_rows(data, file_name, required_columns)
    return ((row.line_number, dict(zip(header.columns, row.cells, strict=True))) for row in rows)


def read_header_and_rows(
    data: bytes,
    file_name: str,
    required_columns: Sequence[str],
    find_columns: ColumnFinder | None = None,
    optional_columns: Sequence[str] = (),
) -> tuple[Header, Iterator[TableRow]]:
    """Return a table's header, and its rows that are not blank.

    The header is the first line that has all `required_columns`. It also determines the delimiter.
    """
    try:
        lines = io.StringIO(data.decode("utf-8-sig"), newline="").readlines()
    except UnicodeDecodeError as error:
        raise UsageError(f"{file_name} is not UTF-8 text ({error.reason}). Save it as 'CSV UTF-8'.") from None
    with _translate_csv_errors(file_name):
        header = _find_header(lines, file_name, required_columns, find_columns, optional_columns)
    return header, _read_rows(lines, file_name, header)


def _read_rows(lines: Sequence[str], file_name: str, header: Header) -> Iterator[TableRow]:
    column_count = len(header.columns)
    reader = csv.reader(lines[header.line_number :], delimiter=header.delimiter, skipinitialspace=True)
    with _translate_csv_errors(file_name):
        for cells in reader:
            line_number = header.line_number + reader.line_num
            if any(cell.strip() for cell in cells[column_count:]):
                raise UsageError(
                    f"{file_name}, line {line_number}: more cells than the header has. "
                    f"Put quotes around a value that contains {header.delimiter!r}."
                )
            if any(cell.strip() for cell in cells):
                cells += [""] * (column_count - len(cells))
                yield TableRow(line_number, list(map(_unescape_cell, cells[:column_count])))


def name_further_columns(header: Header, rows: Sequence[TableRow], known_columns: Sequence[str]) -> dict[str, int]:
    """Return the index of each column that is not in `known_columns`, by its title.

    A repeated title `note` becomes `note_2`. An untitled third column is `column_3`, and is omitted if it is empty.
    """
    indices: dict[str, int] = {}
    for index, (title, column) in enumerate(zip(header.titles, header.columns, strict=True)):
        title = clean_cell(_unescape_cell(title))
        if column in known_columns or not (title or any(row.cells[index].strip() for row in rows)):
            continue
        title = title or f"column_{index + 1}"
        candidates = itertools.chain([title], (f"{title}_{number}" for number in itertools.count(2)))
        indices[next(name for name in candidates if name not in indices)] = index
    return indices


def find_column_name(name: str, column_names: Sequence[str], owner: str) -> str:
    """Return the metadata column that `name` refers to, in any case. `owner` is named in the error."""
    if name in column_names:
        return name
    matches = [column for column in column_names if column.casefold() == clean_cell(str(name)).casefold()]
    if len(matches) == 1:
        return matches[0]
    if not column_names:
        raise UsageError(
            f"{owner} has no metadata column {name!r}, nor any other. "
            "They come from the further columns of the table that `vidprep build --annotations` reads."
        )
    raise UsageError(f"{owner} has no metadata column {name!r}. It has: {', '.join(map(repr, column_names))}.")


def unquote_cell(text: str) -> str:
    """Remove the quotes that a spreadsheet puts around a cell, if `text` is one such cell."""
    if re.fullmatch(r'"([^"]|"")*"', text):
        return text[1:-1].replace('""', '"')
    return text


def clean_cell(cell: str) -> str:
    """Remove surrounding spaces, and compose accents, which macOS may store as separate code points."""
    return unicodedata.normalize("NFC", cell.strip())


@contextmanager
def _translate_csv_errors(file_name: str) -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        raise UsageError(f"{file_name} is not valid CSV ({error}). Look for an unclosed quote.") from None


def create_row_error(file_name: str, row_errors: Sequence[RowError]) -> UsageError:
    """Create one exception that lists the invalid rows of a table."""
    lines = [f"{file_name} has invalid rows:"]
    lines += [f"  line {line_number}: {cause}" for line_number, cause in sorted(row_errors)[:_MAX_REPORTED_ROWS]]
    if len(row_errors) > _MAX_REPORTED_ROWS:
        lines.append(f"  and {len(row_errors) - _MAX_REPORTED_ROWS:,} more")
    return UsageError("\n".join(lines))


def _normalize_column_name(title: str) -> str:
    """`Start time (s)` is the column `start`."""
    without_brackets = re.sub(r"[(\[].*", "", title.lower())
    name = "_".join(re.findall(r"[^\W_]+", without_brackets))
    return re.sub(r"_(name|file|path|time|s|sec|seconds)$", "", name)


def _find_header(
    lines: Sequence[str],
    file_name: str,
    required_columns: Sequence[str],
    find_columns: ColumnFinder | None,
    optional_columns: Sequence[str],
) -> Header:
    for line_number, line in enumerate(lines[:_MAX_HEADER_LINE_NUMBER], 1):
        for delimiter in _DELIMITERS:
            titles = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            columns = list(map(_normalize_column_name, titles))
            for missing_column in sorted({*required_columns, *optional_columns} - set(columns)):
                aliases = _COLUMN_ALIASES.get(missing_column, ())
                columns = [missing_column if column in aliases else column for column in columns]
                if find_columns and missing_column in required_columns and missing_column not in columns:
                    for index in find_columns(titles, missing_column):
                        columns[index] = missing_column
            if not set(required_columns) <= set(columns):
                continue
            for column in columns:
                if column in _COLUMN_ALIASES and columns.count(column) > 1:
                    repeated = [repr(title) for title, name in zip(titles, columns, strict=True) if name == column]
                    raise UsageError(
                        f"{file_name} has two columns named '{column}': {' and '.join(repeated)}. Remove one."
                    )
            return Header(line_number, delimiter, titles, columns)
    raise MissingHeaderError(f"{file_name} needs a header line with the columns {', '.join(required_columns)}.")


def _escape_cell(cell: str | float) -> str | float:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_PREFIXES_TO_ESCAPE) else cell


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_PREFIXES_TO_ESCAPE) else cell
