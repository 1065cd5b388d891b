"""Read a label list, which gives labels to whole videos: a table with a header, or lines of `PATH LABEL`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from vidprep.errors import UsageError
from vidprep.manifests.cut_list import CutRow, read_label_table
from vidprep.manifests.lists import read_list_lines
from vidprep.manifests.recipe import SPLIT_ALIASES, UNLABELLED
from vidprep.manifests.tables import MissingHeaderError, clean_cell, unquote_cell

# In a column that has empty cells, pandas writes 1 as 1.0. NumPy writes it as 1.000e+00.
_INTEGER = r"-?\d{1,9}(?:\.0+)?|-?\d(?:\.\d{1,20})?[eE]\+0?\d"
_INTEGER_CELL = re.compile(rf"{_INTEGER}|-?\d{{1,9}},0")
_FINAL_NUMBER = re.compile(rf'(?<=[\s,;|])"?(?P<number>{_INTEGER})"?$')
_SEPARATORS = " \t,;|\N{NO-BREAK SPACE}"
# A header with spaces between its titles, or the line with which Excel names a file's delimiter.
_IGNORED_LINE = re.compile(r"(video|path|file|filename)( +\w*frames)? +(label|class)|sep=.?", re.IGNORECASE)


class LabelList(NamedTuple):
    name: str
    # The possible readings of its rows. `clip 12 3` is the path `clip 12`, or the path `clip` with 12 frames.
    readings: Sequence[list[CutRow]]
    # Whether it is a table. The labels of other lists are always class numbers.
    has_header: bool


def read_label_lists(files: Sequence[tuple[str, bytes]]) -> list[LabelList]:
    """Parse each (file name, contents). A name such as `val.txt` gives the split of all of that list's rows."""
    label_lists = [_read_label_list(data, name) for name, data in files]
    if len(label_lists) == 1 and label_lists[0].has_header:
        return label_lists
    label_lists = list(map(_apply_file_name_split, label_lists))
    names_without_split = [name for name, readings, _ in label_lists if not any(row.split for row in readings[0])]
    if 0 < len(names_without_split) < len(label_lists):
        raise UsageError(
            f"{names_without_split[0]} gives no split, and another list does. Put train, val or test in its file name."
        )
    return label_lists


def parse_integer(text: str) -> int | None:
    if not _INTEGER_CELL.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def _read_label_list(data: bytes, file_name: str) -> LabelList:
    try:
        rows = read_label_table(data, file_name)
    except MissingHeaderError:
        return LabelList(file_name, _read_path_lines(data, file_name), has_header=False)
    if all(parse_integer(row.label) is not None for row in rows if row.label):
        rows = [row._replace(label=_normalize_class_number(row.label)) for row in rows]
    else:
        rows = [row._replace(label="") if row.label == str(UNLABELLED) else row for row in rows]
    return LabelList(file_name, [rows], has_header=True)


def _normalize_class_number(label: str) -> str:
    """`1.0` gives `1`, and `-1` gives an empty label. `01` stays, because it may be a class's name."""
    number = parse_integer(label)
    if number is None or (label.isascii() and label.isdecimal()):
        return label
    return "" if number == UNLABELLED else str(number)


def _read_path_lines(data: bytes, file_name: str) -> list[list[CutRow]]:
    """Return the lines read as `PATH LABEL`, and as `PATH NUM_FRAMES LABEL` if every labelled line allows that."""
    lines = [(number, line) for number, line in read_list_lines(data, file_name) if not _IGNORED_LINE.fullmatch(line)]
    if not lines:
        raise UsageError(f"{file_name} is empty. Add a row for each video.")
    if not file_name.lower().endswith(".txt") and not any(_FINAL_NUMBER.search(line) for _, line in lines):
        raise UsageError(
            f"{file_name} needs a header line with the columns video, label, and for cuts also start, end. "
            "Without a header, each line must be a path and a class number."
        )
    rows, counted_rows = [], []
    for line_number, line in lines:
        path, label = _split_final_number(clean_cell(unquote_cell(line)))
        row = CutRow(line_number, _clean_path(path), _normalize_class_number(label), None, None, None, "", {})
        rows.append(row)
        shorter_path, frame_count = _split_final_number(path)
        if frame_count:
            counted_rows.append(row._replace(video=_clean_path(shorter_path), frame_count=parse_integer(frame_count)))
        elif not label:
            counted_rows.append(row)
    has_frame_counts = len(counted_rows) == len(rows) and counted_rows != rows
    return [rows, counted_rows] if has_frame_counts else [rows]


def _split_final_number(text: str) -> tuple[str, str]:
    """`my clip 3` gives `my clip` and `3`. The second is empty if `text` does not end in a separate number."""
    match = _FINAL_NUMBER.search(text)
    if match is None or parse_integer(match["number"]) is None:
        return text, ""
    return text[: match.start()].rstrip(_SEPARATORS), match["number"]


def _clean_path(path: str) -> str:
    return unquote_cell(path).replace("\\", "/").rstrip("/")


def _apply_file_name_split(label_list: LabelList) -> LabelList:
    """`ucf101_train_split_1.txt` and `trainlist01.txt` are `train`. A table's own split column has priority."""
    words = re.findall(r"[a-z]+", label_list.name.lower())
    splits = {SPLIT_ALIASES.get(word.removesuffix("list")) for word in words} - {None}
    if len(splits) != 1 or any(row.split for row in label_list.readings[0]):
        return label_list
    split = splits.pop()
    return label_list._replace(readings=[[row._replace(split=split) for row in rows] for rows in label_list.readings])
