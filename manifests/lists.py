"""Read the plain-text lists that are published with a dataset, and the tables that are packaged with vidprep."""

import csv
import functools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from vidprep.errors import UsageError


def read_list_lines(data: bytes, file_name: str) -> Iterator[tuple[int, str]]:
    """Return the lines that are not blank as (line number, text), without leading or trailing delimiters."""
    try:
        lines = data.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise UsageError(f"{file_name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    stripped_lines = (line.strip(" \t;,") for line in lines)
    return ((line_number, line) for line_number, line in enumerate(stripped_lines, 1) if line)


def create_line_error(file_name: str, line_number: int, line: str, expected: str) -> UsageError:
    return UsageError(
        f"{file_name}, line {line_number}: expected {expected}, but found {line[:100]!r}. Use the official file."
    )


def normalize_name(name: str) -> str:
    """Fold case and remove punctuation, as some mirrors do to file names: `A_[b]&c` becomes `abc`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


@functools.cache
def read_pinned_table(dataset: str) -> list[dict[str, str]]:
    """Read a table from manifests/data. These files define published splits, so they must never change."""
    path = Path(__file__).parent / "data" / f"{dataset}.csv"
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def read_pinned_column(dataset: str, column: str) -> dict[str, str]:
    """Return one column of a pinned table, by clip id."""
    return {row["id"]: row[column] for row in read_pinned_table(dataset)}
